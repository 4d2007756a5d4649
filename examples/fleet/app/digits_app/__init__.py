"""A Flower app that trains whichever program the server is given."""

# FedBN: each device keeps its own normalisation layer.
PERSONAL = "norm.*"
