"""Users' arrays and data sets as checked batches, partitions, and built-in data sets."""

from fedet.data.builtin import digits, fashion_mnist
from fedet.data.files import load_arrays
from fedet.data.names import Names
from fedet.data.partitions import by_label, by_user, dirichlet, iid
from fedet.data.parts import Newest
from fedet.data.source import Subset
from fedet.data.tables import from_partitioner, table

__all__ = [
    "Names",
    "Newest",
    "Subset",
    "by_label",
    "by_user",
    "digits",
    "dirichlet",
    "fashion_mnist",
    "from_partitioner",
    "iid",
    "load_arrays",
    "table",
]
