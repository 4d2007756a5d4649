"""Every operator of PyTorch's ``op_db``: compiled for ordinary values, then run on awkward ones."""
