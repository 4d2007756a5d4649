"""A request and its reply, as both sides work with them. `messages.py` is their Flower form."""

import functools
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

from fedet._version import __version__
from fedet.aliases import Config, Stage, Tensors
from fedet.errors import ConfigError, ProgramError
from fedet.wire.sums import Counting, Sum
from fedet.wire.tensors import Shape

COUNT = "num-examples"
TRAIN_LOSS = "train_loss"
EVAL_LOSS = "eval_loss"
# Flower's names for the norm to which a client must clip, and for whether it had to.
CLIPPING_NORM, NORM_BIT = "clipping_norm", "norm_bit"
ALGORITHM_KEY = "fedet-algorithm"
UPLOAD_PREFIX = "fedet/"

_PREFIX = "fedet-"
# Nothing else from the network becomes part of a path.
_Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class AlgorithmSpec(BaseModel, frozen=True, extra="forbid"):
    """What a request says about its algorithm.

    What a client sends joins the arrays of its update, as a change from zero, so that all that
    screens, clips, masks or compresses an update does so to it.

    Attributes:
        name: The name of its class.
        options: Its fields, if it is built in.
        run: Tells this run from others, whose state on the client it must not use.
        uploads: The shape of each tensor that the client must send.
        weighs_equally, is_private: Whether the run has uniform weights, and central DP.
    """

    version: Literal[1] = 1
    name: str
    options: dict[str, Any] | None = None
    run: str = ""
    uploads: dict[str, tuple[Annotated[int, Field(ge=0)], ...]] = {}
    weighs_equally: bool = False
    is_private: bool = False


class Terms(BaseModel):
    """The keys that fedet's server adds to a request's config. docs/formats.md describes them."""

    model_config = ConfigDict(
        alias_generator=lambda name: _PREFIX + name.replace("_", "-"),
        populate_by_name=True,
        extra="forbid",
        frozen=True,
    )

    version: str = ""
    run: str = ""
    program: _Digest | None = None
    program_size: int = 0
    program_memory: int = 0
    program_base: _Digest | None = None
    base_start: int | None = None
    personal: Json[tuple[str, ...]] | None = None
    algorithm: Json[AlgorithmSpec] | None = None
    metrics: Json[dict[str, Counting]] | None = None
    columns: str | None = None
    rounds: Annotated[int, Field(ge=1)] | None = None
    compression: str | None = None
    rows: int = 0
    weight: Annotated[int, Field(ge=1)] | None = None
    statistics_gain: Annotated[float, Field(ge=0)] = 0
    release: int | None = None

    @staticmethod
    def read(config: Config) -> "Terms":
        """The terms in `config`. One that this fedet does not know cannot be met, so it raises."""
        return _read_terms(*((k, v) for k, v in config.items() if str(k).startswith(_PREFIX)))

    def as_config(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_defaults=True, round_trip=True)


def _read_terms(*items: tuple[str, Any]) -> Terms:
    try:
        is_plain = not any(isinstance(value, list) for _, value in items)
        return _validated(items) if is_plain else Terms.model_validate(dict(items))
    except ValidationError as error:
        first, theirs = error.errors()[0], str(dict(items).get("fedet-version", "0.1"))
        problem = f"This fedet cannot read the request's {first['loc'][0]!s:.80}: {first['msg']}."
        if theirs == __version__:
            raise ConfigError(f"{problem} Leave that key to fedet.server_app.") from None
        side = "server" if _numbers(theirs) < _numbers(__version__) else "device"
        raise ConfigError(f"{problem} Upgrade fedet on the {side}.", code=f"old-{side}") from None


@functools.lru_cache(maxsize=8)  # The requests of a round are alike.
def _validated(items: tuple[tuple[str, Any], ...]) -> Terms:
    return Terms.model_validate(dict(items))


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".") if part.isdecimal() and len(part) < 9]


@dataclass(kw_only=True)
class Request:
    """What a client is asked to do.

    Attributes:
        arrays: The model.
        config: The round config, with the keys of `terms`.
        received: What the server half of an algorithm sends.
        by_position: Whether the arrays still have numbers for names, as in Flower's legacy API.
        kind, content: The message's type and records, which only the codecs look into.
    """

    stage: Stage
    arrays: Tensors
    config: Config
    terms: Terms
    received: Tensors = field(default_factory=dict)
    by_position: bool = False
    kind: str = ""
    content: Any = None

    @property
    def before(self) -> Tensors:
        """What an update is a change from: the model, and then zeros for each upload."""
        if self.terms.algorithm is None:
            return self.arrays
        return self.arrays | zeros(self.terms.algorithm.uploads)


def zeros(uploads: dict[str, Shape]) -> Tensors:
    """An algorithm's uploads as zeros that take no memory, under their names in a reply."""
    return {
        UPLOAD_PREFIX + name: np.broadcast_to(np.float32(0), shape or (1,))
        for name, shape in uploads.items()
    }


class Details(BaseModel):
    """What one of fedet's clients says of itself. docs/formats.md describes the fields."""

    model_config = ConfigDict(populate_by_name=True)

    version: str = ""
    program: str = Field(
        default="", validation_alias="fedet-program", serialization_alias="fedet-program"
    )
    personal: list[str] | None = None
    algorithm: str = ""
    columns: str | None = None
    device: bool = False
    weight: float | None = None
    steps: int | None = None
    skipped: int | None = None
    stopped_early: bool | None = None
    stop_reason: str = ""
    undefined: list[str] | None = None
    unread: list[str] | None = None
    sums: Json[dict[str, Sum]] | None = None
    epsilon: Annotated[float, Field(ge=0)] | None = None
    problem: str = ""
    wants: Literal["base", "columns"] | None = None
    received: Annotated[int, Field(ge=0)] = 0


# A Message strategy fails unless all clients report the same metrics, and Flower's PyTorch clients
# do not report these. So they are details, and among the metrics only in the legacy API.
_AS_METRICS = {key: key for key in ("steps", "skipped", "stopped_early")}
_AS_METRICS[ALGORITHM_KEY] = "algorithm"


@dataclass(kw_only=True)
class Reply:
    """What a client answers.

    Attributes:
        count: The examples that it trained on, or scored.
        arrays: The model after training, and then the algorithm's uploads. A score has none.
        details: None if the client is not fedet's.
        records: Whatever else a mod, or a client of the user's, has put in the message.
        client: On the server, the node's id.
        weight: On the server, the reply's weight in the mean.
        undefined: On the server, why each metric that was left out has no value.
    """

    count: int
    arrays: Tensors = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    details: Details | None = None
    records: dict[str, Any] = field(default_factory=dict)
    client: int = 0
    weight: float = 0
    undefined: dict[str, str] = field(default_factory=dict)

    @property
    def sums(self) -> dict[str, Sum]:
        return (self.details and self.details.sums) or {}

    def legacy_metrics(self) -> dict[str, Any]:
        """The metrics as `NumPyClient.fit` returns them."""
        details = {key: getattr(self.details, name, None) for key, name in _AS_METRICS.items()}
        return self.metrics | {key: v for key, v in details.items() if v not in (None, "")}

    def take_legacy_metrics(self, metrics: Config) -> None:
        """Undo `legacy_metrics`."""
        assert self.details is not None
        self.metrics = {key: value for key, value in metrics.items() if key not in _AS_METRICS}
        details = {name: metrics[key] for key, name in _AS_METRICS.items() if key in metrics}
        self.details = self.details.model_copy(update=details)


class Piece(NamedTuple):
    """Some of a program's base, from the byte `start`."""

    start: int
    data: bytes | memoryview


class WantsError(ProgramError):
    """The client needs something more from fedet's server, and then the request again."""

    def __init__(self, wants: Literal["base", "columns"], **details: Any) -> None:
        super().__init__(f"This client needs the run's {wants}.", code="old-server")
        self.details = Details(version=__version__, wants=wants, **details)
