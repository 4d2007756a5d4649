"""The pytest plugin. It imports nothing until a test asks for one of its fixtures."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from fedet.testing.federation import Federation


@pytest.fixture(scope="session")
def federation() -> "type[Federation]":
    """Builds an in-process federation: `federation(client_app, program, clients=3)`."""
    from fedet.testing.federation import Federation

    return Federation


@pytest.fixture(scope="session")
def check_parity() -> Callable[..., Any]:
    """Checks a model against eager PyTorch: `check_parity(model, loss, (x, y))`."""
    from fedet.compiler import check_parity

    return check_parity
