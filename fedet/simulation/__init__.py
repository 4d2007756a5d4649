"""A whole federation on a laptop or a cluster: the real apps, over real serialised messages."""
