"""What protects one message's update, and whether the device's owner is content with that."""

from dataclasses import dataclass

from fedet.device import Limits
from fedet.errors import DeclinedError


@dataclass(frozen=True, kw_only=True)
class Protection:
    """What `client_app` will do to the update. Under any other app that is nothing."""

    masked: bool = False
    strongly_masked: bool = False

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
