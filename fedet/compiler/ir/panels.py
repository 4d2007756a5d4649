"""What a matrix product pays for its columns, which XNNPACK computes a whole panel at a time."""

PANEL = 32
"""With AVX-512. Other processors have panels that divide it."""
_NARROW = 16
_NARROW_COST = 1.25
"""The time of a column in a narrow panel, over that in a full one."""


def paid_columns(columns: int, *, stacked: bool = False) -> float:
    """The time of ``columns``, in columns of full panels. A stack of matrices has only those."""
    full = -(-columns // PANEL) * PANEL
    return full if stacked else min(full, -(-columns // _NARROW) * _NARROW * _NARROW_COST)


def is_narrow(columns: int) -> bool:
    """Whether narrow panels are faster for a product with this many columns."""
    return paid_columns(columns) < paid_columns(columns, stacked=True)
