"""A table's columns as numbers, through a scikit-learn transformer that the user has fitted.

The table is encoded once, so what comes out needs neither pandas nor scikit-learn.
"""

from fedet.data.encoding.encoder import NEVER_FITS, Encoder, is_transformer

__all__ = ["NEVER_FITS", "Encoder", "is_transformer"]
