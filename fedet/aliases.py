"""The type aliases that several packages share."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

Tensors = dict[str, np.ndarray]
Stage = Literal["train", "evaluate"]
Config = Mapping[str, Any]
