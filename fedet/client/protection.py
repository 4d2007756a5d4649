"""What protects one message's update, and whether that meets the device's requirements."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fedet.aliases import Stage
from fedet.client.budget import Budget
from fedet.device import Device, Limits
from fedet.errors import ConfigError, DeclinedError, FedetError, ProgramError

_log = logging.getLogger("flwr")


@dataclass(kw_only=True)
class Protection:
    """What `client_app` will do to the update. Under any other app that is nothing.

    Attributes:
        budget: Where DP is counted. It is set once the client is built, which may name the device.
    """

    masked: bool = False
    strongly_masked: bool = False
    record_dp: bool = False
    local_dp: bool = False
    budget: Budget | None = None

    def hides_figures(self, device: Device | None) -> bool:
        """Whether losses, scores and error texts must stay on the device."""
        return self.record_dp or (device is not None and device.limits.requires_dp)

    def check(self, stage: Stage, device: Device | None, delivered: str | None) -> None:
        """Raise unless the client may do this work.

        Args:
            delivered: The program's digest, if the server chose it.
        """
        if stage == "evaluate":
            if self.hides_figures(device):
                raise DeclinedError(
                    "This client keeps its data under DP, and no noise would protect a score. "
                    "Evaluate on the server, with test=."
                )
        elif device is not None:
            self.check_masks(limits := device.limits)
            if limits.requires_dp and not self.local_dp:
                self._check_record_dp(device, limits, delivered)

    def check_masks(self, limits: Limits) -> None:
        """Raise unless the update has the masks that `limits` require."""
        if limits.require_strong_masks and not self.strongly_masked:
            raise DeclinedError(
                "This device requires SecAgg+ with strong masks. They need secagg= on "
                "fedet.server_app, and a current fedet.client_app on every client of the round."
            )
        if limits.require_secagg and not self.masked:
            raise DeclinedError(
                "This device requires SecAgg+. That needs secagg= on the server, and "
                "fedet.client_app on the device."
            )

    def _check_record_dp(self, device: Device, limits: Limits, delivered: str | None) -> None:
        if not self.record_dp:
            raise DeclinedError(
                "This device requires DP, and its app has none. Give fedet.client_app a record_dp= "
                "or a local_dp=, or `fedet node` its --record-dp."
            )
        trusted = delivered is None or delivered in device.programs.installed
        if not trusted and limits.programs is None:
            raise DeclinedError(
                "This device requires DP, and a program does its own clipping, so the owner must "
                f"vouch for it. Use `fedet install`, or add {delivered} to the limit 'programs'."
            )


@contextlib.contextmanager
def withholding_errors(hides_figures: Callable[[], bool]) -> Iterator[None]:
    """Keep on the device the text of an error that may quote its data."""
    try:
        yield
    except (ConfigError, DeclinedError, ProgramError):
        raise  # These are about the request, the program and the owner's limits.
    except Exception as error:
        if not hides_figures():
            raise
        trace = not isinstance(error, FedetError)
        _log.warning("Under DP the server is not told of this error: %s", error, exc_info=trace)
        raise FedetError(
            "The client failed. The cause may quote data that is under DP, so it is only in the "
            "client's own log."
        ) from None
