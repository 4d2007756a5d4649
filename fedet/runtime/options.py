"""The hyperparameters of local training, checked once."""

from dataclasses import dataclass

from fedet.checks import flag, real
from fedet.errors import ConfigError


@dataclass(frozen=True)
class FitOptions:
    """How a gradient becomes a step."""

    optimizer: str
    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    betas: tuple[float, float]
    eps: float
    proximal_mu: float
    clip_norm: float | None

    def __post_init__(self) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay", "eps", "proximal_mu"):
            object.__setattr__(self, name, real(name, getattr(self, name)))
        object.__setattr__(self, "nesterov", flag("nesterov", self.nesterov))
        real("dampening", self.dampening, 1)
        if self.clip_norm is not None and real("clip_norm", self.clip_norm) == 0:
            raise ConfigError("clip_norm must be above 0. Use None to switch clipping off.")
        if self.optimizer not in ("sgd", "adamw"):
            raise ConfigError(f"optimizer must be 'sgd' or 'adamw', not {self.optimizer!r}.")
        if self.optimizer == "adamw" and (self.momentum or self.dampening or self.nesterov):
            raise ConfigError("momentum, dampening and nesterov belong to SGD; AdamW takes betas.")
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ConfigError(
                f"nesterov needs momentum above 0 and no dampening, not momentum={self.momentum} "
                f"and dampening={self.dampening}."
            )
        is_pair = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        if not is_pair or any(real("betas", beta, 1) == 1 for beta in self.betas):
            raise ConfigError(f"betas must be two numbers in [0, 1), not {self.betas!r}.")
