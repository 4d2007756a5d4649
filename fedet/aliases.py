"""The type aliases that several packages share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Tensors = dict[str, np.ndarray]
Config = Mapping[str, Any]
