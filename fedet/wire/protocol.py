"""A request and its reply, as both sides work with them. `messages.py` is their Flower form."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

from fedet._version import __version__
from fedet.aliases import Config, Stage, Tensors
from fedet.errors import ConfigError, ProgramError
from fedet.wire.config import RoundConfig
from fedet.wire.sums import Counting, Sum
from fedet.wire.tensors import Shape

COUNT = "num-examples"
TRAIN_LOSS = "train_loss"
EVAL_LOSS = "eval_loss"
# Flower's names for the norm to which a client must clip, and for whether it had to.
CLIPPING_NORM, NORM_BIT = "clipping_norm", "norm_bit"
ALGORITHM_KEY = "fedet-algorithm"
UPLOAD_PREFIX = "fedet/"
DELTA = "fedet-delta"
"""The name of the one array of a compressed update."""
GIVE_MODEL = "query.fedet"
"""The kind of request that gives a device a model to serve."""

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
    missed: int | None = None
    metrics: Json[dict[str, Counting]] | None = None
    columns: str | None = None
    rounds: Annotated[int, Field(ge=1)] | None = None
    compression: str | None = None
    rows: int = 0
    weight: Annotated[int, Field(ge=1)] | None = None
    statistics_gain: Annotated[float, Field(ge=0)] = 0
    release: int | None = None

    @staticmethod
    def split(config: Config) -> tuple[dict[str, Any], "Terms"]:
        """The rest of `config`, and its terms. One that this fedet does not know raises."""
        rest = {key: value for key, value in config.items() if not str(key).startswith(_PREFIX)}
        return rest, _read_terms(*(item for item in config.items() if item[0] not in rest))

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


class Encoded(NamedTuple):
    """An array in one of fedet's shorter forms, with the fields of Flower's `Array`."""

    dtype: str
    shape: Shape
    stype: str
    data: bytes


class Envelope(NamedTuple):
    """How a request is a message of Flower's. Only the codec looks into it.

    Attributes:
        array_key, config_key: The names of the records that hold the model and the config.
        records: Whatever else a strategy has put in the message.
        metadata: Those of the message in which a client got the request.
    """

    is_legacy: bool = False
    array_key: str = "arrays"
    config_key: str = "config"
    records: Mapping[str, Any] = {}
    group: str = ""
    metadata: Any = None

    @staticmethod
    def legacy(stage: Stage, group: str = "") -> "Envelope":
        name = "fitins" if stage == "train" else "evaluateins"
        return Envelope(True, f"{name}.parameters", f"{name}.config", group=group)


@dataclass(kw_only=True, eq=False)
class Request:
    """What a client is asked to do. Many clients may share one, so nothing in it is changed.

    Attributes:
        kind: Flower's type of its message.
        arrays: The model.
        by_position: Whether those still have numbers for names, as in Flower's legacy API.
        config: The round config, without the keys of `terms`.
        received: What the server half of an algorithm sends.
        secagg: The step of SecAgg+ that this is, if any.
        program: The files of the program, for a client that has asked for them.
        piece: As `data`, some of the program's base, from the byte that `terms` names.
    """

    stage: Stage = "train"
    kind: str = "train"
    arrays: Tensors = field(default_factory=dict)
    by_position: bool = False
    config: Config = field(default_factory=dict)
    terms: Terms = field(default=Terms())
    received: Tensors = field(default_factory=dict)
    secagg: Mapping[str, Any] | None = None
    program: Tensors = field(default_factory=dict)
    piece: Tensors = field(default_factory=dict)
    envelope: Envelope = field(default=Envelope())

    @functools.cached_property
    def before(self) -> Tensors:
        """What an update is a change from: the model, and then zeros for each upload."""
        if self.terms.algorithm is None:
            return self.arrays
        return self.arrays | zeros(self.terms.algorithm.uploads)

    @functools.cached_property
    def settings(self) -> RoundConfig:
        return RoundConfig.parse(self.config)

    @property
    def trains(self) -> bool:
        """Under SecAgg+ only the third request of a round does, which brings the model."""
        return self.kind == "train" and bool(self.arrays)

    def with_terms(self, **changes: Any) -> "Request":
        return replace(self, terms=self.terms.model_copy(update=changes))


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
        count: The examples that it trained on, or scored. None if the request was for neither.
        arrays: The model after training, and then the algorithm's uploads. A score has none.
            Until the server has screened them, they may be `Encoded`.
        details: None if the client is not fedet's.
        secagg: Its answer to a step of SecAgg+.
        records: Whatever else a mod, or a client of the user's, has put in the message.
        size: On the server, the bytes of its message.
        client: On the server, the node's id.
        weight: On the server, the reply's weight in the mean.
        undefined: On the server, why each metric that was left out has no value.
    """

    count: Any = None
    arrays: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    details: Details | None = None
    secagg: dict[str, Any] | None = None
    records: dict[str, Any] = field(default_factory=dict)
    size: int = 0
    client: int = 0
    weight: float = 0
    undefined: dict[str, str] = field(default_factory=dict)

    @property
    def sums(self) -> dict[str, Sum]:
        return (self.details and self.details.sums) or {}

    def legacy_metrics(self) -> dict[str, Any]:
        """The metrics as `NumPyClient.fit` returns them."""
        return self._details_as_metrics() | self.metrics

    def take_legacy_metrics(self, metrics: Config) -> None:
        """Undo `legacy_metrics`."""
        ours = self._details_as_metrics()
        self.metrics = {k: v for k, v in metrics.items() if k not in ours or v != ours[k]}

    def _details_as_metrics(self) -> dict[str, Any]:
        details = {key: getattr(self.details, name, None) for key, name in _AS_METRICS.items()}
        return {key: value for key, value in details.items() if value not in (None, "")}


class WantsError(ProgramError):
    """The client needs something more from fedet's server, and then the request again."""

    def __init__(self, wants: Literal["base", "columns"], **details: Any) -> None:
        super().__init__(f"This client needs the run's {wants}.", code="old-server")
        self.details = Details(version=__version__, wants=wants, **details)
