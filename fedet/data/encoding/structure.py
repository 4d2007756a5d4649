"""What a fitted transformer expects of each column, from scikit-learn's public attributes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedet.data.cells import is_missing, plain


@dataclass
class Expected:
    """Of one column that the transformer reads.

    Attributes:
        categories: Those of its encoder, if it has one.
        markers: The ways to say "missing" that its imputer or its encoder knows.
        is_text: Whether they were fitted on text.
        ignores_unknown: Whether the encoder takes any value.
    """

    categories: list[Any] | None = None
    markers: list[Any] = field(default_factory=list)
    is_text: bool = False
    ignores_unknown: bool = False


def input_names(transformer: Any) -> list[str] | None:
    """The columns that it was fitted on, or None if those had no names."""
    first = next(iter(_steps(transformer)), transformer)
    names = getattr(first, "feature_names_in_", None)
    return None if names is None else list(names)


def expectations(transformer: Any, names: Sequence[Any]) -> dict[Any, Expected]:
    """By the name of each column that is not dropped unread."""
    found: dict[Any, Expected] = {}
    for name, step, position in _readers(transformer, list(names)):
        expected = found.setdefault(name, Expected())
        if hasattr(step, "missing_values"):
            expected.markers += [step.missing_values] * is_missing(step.missing_values)
            fills = getattr(step, "statistics_", None)
            expected.is_text |= fills is not None and isinstance(fills[position], str)
        if isinstance(categories := getattr(step, "categories_", None), list):
            expected.categories = known = list(map(plain, categories[position]))
            expected.markers += filter(is_missing, known)
            expected.is_text |= any(isinstance(each, str) for each in known)
            expected.ignores_unknown = getattr(step, "handle_unknown", None) != "error"
    return {name: found[name] for name in names if name in found}


def _readers(transformer: Any, names: list[Any]) -> Iterator[tuple[Any, Any, int]]:
    """Each column with each step that can still tell its values, and its position in that step."""
    if steps := _steps(transformer):
        for step in steps:
            yield from _readers(step, names)
            if hasattr(step, "statistics_"):  # A SimpleImputer leaves the other values be.
                names = _after_imputer(step, names)
            elif not hasattr(step, "scale_"):  # A scaler passes missing ones on.
                break
    elif hasattr(transformer, "transformers_"):
        for _, part, chosen in transformer.transformers_:
            if part != "drop" and (selected := _selected(names, chosen)):
                yield from _readers(part, selected)
    elif hasattr(transformer, "transformer_list"):
        for _, part in transformer.transformer_list:
            if part != "drop":
                yield from _readers(part, names)
    else:
        yield from ((name, transformer, position) for position, name in enumerate(names))


def _steps(transformer: Any) -> list[Any]:
    steps = transformer.steps if hasattr(transformer, "named_steps") else ()
    return [step for _, step in steps if step not in (None, "passthrough")]


def _after_imputer(imputer: Any, names: list[Any]) -> list[Any]:
    """It drops a column that it saw no value of, and may add indicators."""
    own = list(getattr(imputer, "feature_names_in_", [f"x{i}" for i in range(len(names))]))
    ours = dict(zip(own, names, strict=True))
    return [ours.get(name, name) for name in imputer.get_feature_names_out()]


def _selected(names: list[Any], chosen: Any) -> list[Any]:
    """A `ColumnTransformer` takes names, positions or a mask, and one, a list or a slice."""
    import pandas

    series = pandas.Series(names, index=names, dtype=object)
    if not isinstance(chosen, slice):
        chosen = np.atleast_1d(chosen).tolist()
    given = (chosen.start, chosen.stop) if isinstance(chosen, slice) else chosen
    return list((series.loc if any(isinstance(c, str) for c in given) else series.iloc)[chosen])
