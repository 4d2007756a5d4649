"""Users' arrays and data sets as checked batches, partitions, and built-in data sets."""
