"""Rewrites into operators that ExecuTorch runs correctly and fast, one operator family a file."""

from fedet.compiler.ops import (
    activations,
    convolution,
    elementwise,
    indexing,
    losses,
    masks,
    matmul,
    normalization,
    pooling,
    random,
    recurrent,
    reductions,
    resampling,
    shapes,
)

__all__ = [
    "activations",
    "convolution",
    "elementwise",
    "indexing",
    "losses",
    "masks",
    "matmul",
    "normalization",
    "pooling",
    "random",
    "recurrent",
    "reductions",
    "resampling",
    "shapes",
]
