"""The errors that fedet raises. Each names the thing, the value seen and the way out."""

__all__ = [
    "ConfigError",
    "DataError",
    "DeclinedError",
    "ExportError",
    "FedetError",
    "FedetWarning",
    "NonFiniteError",
    "ProgramError",
    "StateError",
]


class FedetError(Exception):
    """Base class of every failure that a user can cause.

    Attributes:
        code: The kind of failure, in a word. It is all that a real device tells its server.
    """

    code = "failed"

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code or self.code


class ConfigError(FedetError):
    """An option or hyperparameter has a value that cannot work."""

    code = "config"


class DataError(FedetError):
    """Examples do not fit the program: a wrong shape, a bad label, a non-finite value."""

    code = "data"


class DeclinedError(FedetError):
    """A device will not do this work: it is not ready, or its owner's limits forbid it."""

    code = "declined"


class ExportError(FedetError):
    """A model cannot become a program that trains as PyTorch would train it."""


class NonFiniteError(FedetError):
    """Training met a NaN or an infinity. The state is as it was before the call."""

    code = "non-finite"


class ProgramError(FedetError):
    """A .pte file is damaged, too new, or not a training program."""

    code = "program"


class StateError(FedetError):
    """Named tensors do not match the program's state."""

    code = "state"


class FedetWarning(UserWarning):
    """Advice. The result is right all the same."""
