"""Which of a program's tensors travel, under which names, and in which order."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import numpy as np

from fedet.aliases import Tensors
from fedet.checks import patterns_in
from fedet.errors import ConfigError, StateError
from fedet.wire.tensors import Shape, as_float, differences, listing, shapes

if TYPE_CHECKING:
    from fedet.program import Manifest
    from fedet.runtime.cache import LoadedProgram

_schemas: "weakref.WeakKeyDictionary[LoadedProgram, dict[tuple[str, ...], Schema]]"
_schemas = weakref.WeakKeyDictionary()


def schema_of(program: "LoadedProgram", personal: object) -> "Schema":
    """The schema of a program with these personal patterns. It is worked out once."""
    known, patterns = _schemas.setdefault(program, {}), patterns_in("personal", personal)
    if patterns not in known:
        known[patterns] = Schema(program.manifest, patterns)
    return known[patterns]


class Schema:
    """Maps between a program's state and the arrays of a request.

    A request takes one of four forms, each in the order of the user's `model.state_dict()`:
    the shared float tensors, which is what fedet itself sends; those and the personal ones;
    the whole state, counters included; or the whole `model.state_dict()`.

    Attributes:
        floats: Names of the state's float tensors.
        shared: Those of them that travel.
        personal: Names of the state tensors that stay on the client.
        counters: Names of the state's integer tensors.
        moving: Names of the tensors that a round may change: the shared ones and counters.
        buffers: Names of the state tensors that are measured, not trained, counters included.
        trainable: Names of the tensors that gradients move, with their tied names.
        weights: Names of the shared trainable tensors, each under one name.
        statistics: For each shared buffer, the least size that its values are taken to have.
    """

    def __init__(self, manifest: "Manifest", personal: Sequence[str] = ()) -> None:
        self._specs = {spec.name: spec for spec in manifest.state}
        self._variances = frozenset(manifest.variances)
        self._sources = {entry.name: entry.source for entry in manifest.state_dict}
        self._shapes = {entry.name: tuple(entry.shape) for entry in manifest.state_dict}
        whole = tuple(self._sources)
        for name, spec in self._specs.items():
            self._sources.setdefault(name, name)
            self._shapes.setdefault(name, tuple(spec.shape))

        state = tuple(name for name in self._sources if name in self._specs)
        self.counters = tuple(name for name in state if "float" not in self._specs[name].dtype)
        self.personal = self._match(personal)
        self.buffers = tuple(name for name in state if not self._specs[name].trainable)
        self.floats = tuple(name for name in state if name not in self.counters)
        self.shared = tuple(name for name in self.floats if name not in self.personal)
        self.moving = {*self.shared, *self.counters} - self.personal
        if not self.shared:
            raise ConfigError(
                f"personal={list(personal)} matches every tensor, which leaves nothing to "
                "federate. Narrow the patterns."
            )
        self.trainable = frozenset(
            name
            for name, source in self._sources.items()
            if source is not None and self._specs[source].trainable
        )
        self.weights = tuple(name for name in self.shared if name in self.trainable)
        self.statistics = {
            name: float(name not in self._variances)
            for name in self.shared
            if name not in self.trainable
        }
        self._forms = list(filter(None, dict.fromkeys([self.shared, self.floats, state, whole])))
        self._usual = self._of(self.shared)

    def ordered(self, tensors: Mapping[str, np.ndarray]) -> Tensors:
        """Named arrays, in whatever order they came, in the program's order."""
        seen = shapes(tensors)
        if seen == self._usual:
            return {name: tensors[name] for name in self.shared}
        form = self._closest({form: differences(self._of(form), seen) for form in self._forms})
        return {name: tensors[name] for name in form}

    def named(self, arrays: Sequence[Any]) -> Tensors:
        """Arrays that came by position, under their names."""
        forms = [form for form in self._forms if len(form) == len(arrays)]
        if not forms:
            counts = " or ".join(dict.fromkeys(str(len(form)) for form in self._forms))
            raise StateError(
                f"Got {len(arrays)} arrays, but this program takes {counts}. Send one for each of "
                f"parameter_names ({listing(self.shared)}), or a whole model.state_dict(). "
                "Server and clients need the same personal patterns.",
                code="arrays",
            )
        arrays = [as_float(a) if hasattr(a, "detach") else np.asarray(a) for a in arrays]
        named = {form: dict(zip(form, arrays, strict=True)) for form in forms}
        problems = {form: differences(self._of(form), shapes(named[form])) for form in forms}
        return named[self._closest(problems)]

    def to_state(self, tensors: Tensors) -> Tensors:
        """The part of the state that `tensors` sets: no frozen or tied entry.

        No variance or counter is below 0, where noise or momentum can put them.
        """
        state = {}
        for name, array in tensors.items():
            if (spec := self._specs.get(name)) is None:
                continue
            if name in self._variances or name in self.counters:
                array = np.asarray(np.maximum(array, 0))
            if array.dtype != spec.dtype:
                with np.errstate(over="ignore", invalid="ignore"):
                    # An aggregator returns a counter as a float, perhaps a noisy one.
                    array = (np.rint(array) if name in self.counters else array).astype(spec.dtype)
            state[name] = array.reshape(spec.shape)
        return state

    def mirror(self, request: Tensors, state: Mapping[str, np.ndarray]) -> Tensors:
        """`state` with the names, order and shapes of `request`. The rest of it is echoed.

        The arrays are views, not copies.
        """
        reply = {}
        for name, array in request.items():
            source = self._sources[name]
            if source is None or source in self.personal:
                reply[name] = array
            else:
                reply[name] = state[source].reshape(array.shape)
        return reply

    def independent(self, tensors: Tensors) -> Tensors:
        """Those of `tensors` that an update decides. The rest follow from them, or stand still."""
        shared = set(self.shared)
        return {n: a for n, a in tensors.items() if n in shared or n not in self._sources}

    def completed(self, before: Tensors, independent: Tensors) -> Tensors:
        """Undo `independent`: tied entries follow their source, and the others are `before`'s."""
        whole = dict(before)
        for name, array in before.items():
            if (source := self._sources.get(name, name)) in independent:
                whole[name] = independent[source].reshape(array.shape)
        return whole

    def _of(self, form: Sequence[str]) -> dict[str, Shape]:
        return {name: self._shapes[name] for name in form}

    @staticmethod
    def _closest(problems: Mapping[tuple[str, ...], list[str]]) -> tuple[str, ...]:
        form = min(problems, key=lambda form: len(problems[form]))
        if problems[form]:
            raise StateError(
                f"The arrays do not fit the program: {listing(problems[form])}. Start the run "
                "from fedet.initial_arrays(program), or from the exported model's state_dict(). "
                "Server and clients need the same personal patterns.",
                code="arrays",
            )
        return form

    def _match(self, patterns: Iterable[str]) -> frozenset[str]:
        sources = {name: source for name, source in self._sources.items() if source is not None}
        matched: set[str] = set()
        for pattern in patterns:
            found = {source for name, source in sources.items() if fnmatchcase(name, pattern)}
            if not found:
                raise ConfigError(
                    f"The personal pattern {pattern!r} matches no tensor that training changes. "
                    f"Use * as in 'head.*'. The names are: {listing(sources)}."
                )
            matched |= found
        return frozenset(matched)
