"""Makes the draws of users' data sets and maps, such as augmentations, follow the run's seed.

A generator that simply ran on would carry one client's draws into the next, and the result would
depend on which worker had been given whom.
"""

import contextlib
import functools
import hashlib
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from fedet.data.base import Source, Wrapper

T = TypeVar("T")

_DEPTH = 12
_LARGEST_CONTAINER = 256  # A longer one holds examples or their paths, not transforms.


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on every part, and is the same in every process."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:4], "little")


@contextlib.contextmanager
def seeding(seed: int, own: Iterable[Any] = ()) -> Iterator[None]:
    """Seed the global generators and those in `own` for the block. They are put back after."""
    torch = sys.modules.get("torch")
    shared = [random, np.random, *([] if torch is None else [torch.default_generator])]
    with contextlib.ExitStack() as stack:
        for index, generator in [*enumerate(shared), *enumerate(own, start=3)]:
            stack.callback(_reseed(generator, derive_seed(seed, index)))
        yield


def seeded(read: Callable[[], T], seed: int, own: Sequence[Any] = ()) -> T:
    """`read()`, under `seeding`."""
    torch = sys.modules.get("torch")
    with seeding(seed, own):
        result = read()
    # A data set that imports torch as it reads has just drawn from an unseeded generator.
    return result if sys.modules.get("torch") is torch else seeded(read, seed, own)


class SeededSource(Wrapper):
    """`source`, with each batch drawn from `seed`.

    A batch that is asked for again is drawn afresh, as in training, unless it is `repeatable`.
    """

    def __init__(self, source: Source, seed: int, *, repeatable: bool) -> None:
        super().__init__(source)
        self._seed, self._repeatable = seed, repeatable
        self._own = generators_in(source)
        self._batches = 0

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self._read(self.source.take, indices)

    def targets(self, indices: np.ndarray) -> Any:
        return self._read(self.source.targets, indices)

    def _read(self, read: Callable[[np.ndarray], T], indices: np.ndarray) -> T:
        self._batches += 1
        seed = derive_seed(self._seed, indices[:1] if self._repeatable else self._batches)
        return seeded(lambda: read(indices), seed, self._own)


def with_seed(source: Source, seed: int, *, repeatable: bool) -> Source:
    """A `SeededSource`, unless `source` is plain arrays, which draw nothing."""
    return SeededSource(source, seed, repeatable=repeatable) if source.may_draw else source


def mapped(source: Source, function: Callable[[Any, Any], tuple[Any, Any]], seed: int) -> Source:
    """`source`, with `function(x, y)` in place of each batch. Its draws follow `seed`."""
    return SeededSource(_Mapped(source, function), seed, repeatable=False)


class _Mapped(Wrapper):
    def __init__(self, source: Source, function: Callable[[Any, Any], tuple[Any, Any]]) -> None:
        super().__init__(source)
        self._function, self.may_draw = function, True  # So it is read a batch at a time.

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self._function(*self.source.take(indices))

    def targets(self, indices: np.ndarray) -> Any:
        return self.take(indices)[1]


def generators_in(root: object) -> list[Any]:
    """The generators that `root` reaches through attributes, closures and the globals it names."""
    kinds: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.Generator)
    if (torch := sys.modules.get("torch")) is not None:
        kinds += (torch.Generator,)
    found, level, seen = [], [root], dict[int, object]()
    for _ in range(_DEPTH):
        fresh = {id(each): each for each in level if id(each) not in seen}
        seen |= fresh
        found += [each for each in fresh.values() if issubclass(type(each), kinds)]
        level = [part for each in fresh.values() for part in _parts(each)]
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def _parts(value: Any) -> Iterator[Any]:
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        if len(value) <= _LARGEST_CONTAINER:
            yield from value.values() if issubclass(kind, dict) else value
    elif kind is types.FunctionType:
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
        yield from (value.__defaults__, value.__kwdefaults__, value.__closure__)
    elif kind is types.CellType:
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield value.cell_contents
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif kind is functools.partial:
        yield from (value.func, value.args, value.keywords)
    elif not issubclass(kind, type | types.ModuleType) and hasattr(value, "__dict__"):
        yield from vars(value).values()
        for base in kind.__mro__:
            # Its methods may name a global generator. Those of a library are not worth the walk.
            if not _is_installed(base.__module__):
                yield from (part for _, part in sorted(vars(base).items()))


def _names(code: types.CodeType) -> list[str]:
    nested = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in nested for name in _names(each))]


@functools.cache
def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    # A worker's `__main__` has no file, so the script's must not count here either.
    in_a_library = package != "__main__" and "-packages" in file
    return in_a_library or package == "fedet" or package in sys.stdlib_module_names


def _reseed(generator: Any, seed: int) -> Callable[[], object]:
    """Seed a generator, and return the function that puts it back."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        state, bits.state = bits.state, type(bits)(seed).state
        return functools.partial(setattr, bits, "state", state)
    if hasattr(generator, "getstate"):
        restore = functools.partial(generator.setstate, generator.getstate())
    else:
        restore = functools.partial(generator.set_state, generator.get_state())
    (generator.manual_seed if hasattr(generator, "manual_seed") else generator.seed)(seed)
    return restore
