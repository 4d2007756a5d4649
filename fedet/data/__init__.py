"""Users' arrays and data sets as checked batches, partitions, and built-in data sets."""

from fedet.data.builtin import digits, fashion_mnist
from fedet.data.files import load_arrays
from fedet.data.partitions import dirichlet, iid
from fedet.data.source import Subset

__all__ = ["Subset", "digits", "dirichlet", "fashion_mnist", "iid", "load_arrays"]
