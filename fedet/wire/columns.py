"""The order in which all the clients of a run read the columns of their tables."""

import json
from collections.abc import Sequence

from fedet.aliases import Config
from fedet.errors import ConfigError

COLUMNS_KEY = "fedet-columns"


def as_config(columns: Sequence[str] | None) -> dict[str, str]:
    # As text, since a legacy config cannot hold a list.
    return {} if columns is None else {COLUMNS_KEY: json.dumps(list(columns))}


def read(config: Config) -> tuple[str, ...] | None:
    if COLUMNS_KEY not in config:
        return None
    try:
        return tuple(map(str, json.loads(config[COLUMNS_KEY])))
    except (RecursionError, TypeError, ValueError) as error:
        raise ConfigError(f"The config's {COLUMNS_KEY} is not a JSON list of names.") from error
