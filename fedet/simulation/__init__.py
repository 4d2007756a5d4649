"""A whole federation on a laptop or a cluster: the real server and clients, on simulated nodes."""
