"""A run's state as JSON and tensors, so that nothing is pickled."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays

from fedet.aliases import Tensors
from fedet.errors import ConfigError
from fedet.wire.arrays import from_record, to_record


def pack(value: Any, tensors: Tensors) -> Any:
    """`value` as JSON, with its arrays moved into `tensors`. Containers become `{type: items}`."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray):
        tensors[key := f"state/{len(tensors)}"] = value
        return {"array": key}
    if isinstance(value, bytes):
        return {"bytes": pack(np.frombuffer(value, np.uint8), tensors)}
    if isinstance(value, ArrayRecord):
        return {"record": pack(from_record(value), tensors)}
    if isinstance(value, Parameters):
        return {"parameters": pack(parameters_to_ndarrays(value), tensors)}
    if isinstance(value, Mapping):
        return {"dict": [[pack(k, tensors), pack(v, tensors)] for k, v in value.items()]}
    if isinstance(value, list):
        return [pack(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": pack(list(value), tensors)}
    raise ConfigError(
        f"A checkpoint cannot hold a {type(value).__name__}. Keep the strategy's state and "
        "metrics to NumPy arrays, numbers and strings, in lists and dicts."
    )


def unpack(packed: Any, tensors: Tensors) -> Any:
    if isinstance(packed, list):
        return [unpack(item, tensors) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, inner),) = packed.items()
    build: Any = {
        "array": tensors.__getitem__,
        "bytes": np.ndarray.tobytes,
        "record": to_record,
        "parameters": ndarrays_to_parameters,
        "dict": dict,
        "tuple": tuple,
    }[kind]
    return build(unpack(inner, tensors))
