"""How a request names an algorithm, and how that algorithm's tensors travel.

What the server sends is one more record. What a client sends joins the arrays of its update, as
a change from zero, so that all that screens, clips, masks or compresses an update does so to it.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, RecordDict

from fedet.aliases import Config, Tensors
from fedet.errors import ConfigError
from fedet.wire.arrays import Shape, from_record

ALGORITHM_KEY = "fedet-algorithm"
RECORD = "fedet-algorithm.v1"
UPLOAD_PREFIX = "fedet/"
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class AlgorithmSpec:
    """What a request says about its algorithm.

    Attributes:
        name: The name of its class.
        options: Its fields, if it is built in.
        run: Tells this run from others, whose state on the client it must not use.
        uploads: The shape of each tensor that the client must send.
    """

    name: str
    options: dict[str, Any] | None
    run: str
    uploads: dict[str, Shape]

    @classmethod
    def read(cls, config: Config) -> "AlgorithmSpec | None":
        if ALGORITHM_KEY not in config:
            return None
        try:
            fields = json.loads(config[ALGORITHM_KEY])
            if (version := fields["version"]) > _VERSION:
                raise ConfigError(
                    f"The server's {ALGORITHM_KEY} has version {version}, and this fedet reads "
                    f"up to version {_VERSION}. Upgrade fedet on the device."
                )
            spec = cls(
                name=str(fields["name"]),
                options=fields["options"] and dict(fields["options"]),
                run=str(fields["run"]),
                uploads={name: tuple(shape) for name, shape in fields["uploads"].items()},
            )
            spec.zeros()
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ConfigError(
                f"The config's {ALGORITHM_KEY} is malformed ({error!r:.80}). Leave it to "
                "fedet.server_app(algorithm=...)."
            ) from error
        return spec

    def as_config(self) -> dict[str, str]:
        text = json.dumps({"version": _VERSION, **asdict(self)}, default=np.generic.item)
        return {ALGORITHM_KEY: text}

    def zeros(self) -> Tensors:
        """What the uploads are a change from, under their names in a reply. It takes no memory."""
        return {
            UPLOAD_PREFIX + name: np.broadcast_to(np.float32(0), shape or (1,))
            for name, shape in self.uploads.items()
        }

    def compressible(self) -> set[str]:
        """The uploads that are arrays. A single number must be neither rounded nor put off."""
        return {UPLOAD_PREFIX + name for name, shape in self.uploads.items() if shape}


def upload_of(name: str) -> str | None:
    """The key of `client.send` that an array of a reply belongs to. None for one of the model."""
    return name.split("/")[1] if name.startswith(UPLOAD_PREFIX) else None


def read(request: RecordDict) -> Tensors:
    """The tensors that the server half sent."""
    record = request.get(RECORD)
    return from_record(record) if isinstance(record, ArrayRecord) else {}
