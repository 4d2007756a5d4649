"""What travels between a server and its clients, and how Flower's messages carry it."""
