"""The codes of failures. A real device's error leaves as a code, with the fixed words below."""

from typing import NamedTuple


class Code(NamedTuple):
    """`number` is the code in Flower's `Error`."""

    number: int
    words: str


class Refusal(NamedTuple):
    """What stands in for a reply: the text of an error, and its code."""

    reason: str
    code: str = "lost"


CODES = {
    # These come before the client has used its data, so they cost no privacy.
    "declined": Code(100, "The device declines to work now."),
    "not-ready": Code(101, "The device declines: its owner's ready check says no."),
    "battery": Code(102, "The device declines: it is on battery, or its battery is low."),
    "temperature": Code(103, "The device declines: it is too hot."),
    "no-data": Code(104, "The device has no examples for this work."),
    "dropped": Code(105, "The client dropped out."),
    "limits": Code(110, "The program is beyond the device's limits of size or memory."),
    "not-approved": Code(111, "The device's owner has not approved this program."),
    "needs-secagg": Code(
        112,
        "The device requires SecAgg+ with strong masks. Run fedet.server_app with "
        "secagg=fedet.SecAgg().",
    ),
    "needs-dp": Code(113, "The device requires DP, and its app has none."),
    "private": Code(114, "The device keeps this to itself, since nothing would protect it."),
    "budget": Code(115, "The device has too little of its privacy budget left."),
    "classes": Code(
        116,
        "Under DP the device does not name its classes. Export the program on its table.",
    ),
    "other-program": Code(120, "The device has another program. Give both the same .pte."),
    "personal": Code(121, "The device and the server need the same personal= patterns."),
    "algorithm": Code(122, "The device and the server need the same algorithm=."),
    "arrays": Code(123, "The request's arrays do not fit the device's program."),
    "columns": Code(124, "The device's table has other columns or classes than the run."),
    "old-device": Code(125, "The device cannot read the request. Upgrade fedet on the device."),
    "old-server": Code(126, "The device cannot serve the request. Upgrade fedet on the server."),
    "no-program": Code(
        404,
        "This client lacks the program. Run fedet.server_app, which sends it, or put it on the "
        "device with `fedet install`.",
    ),
    # These may come after it has.
    "lost": Code(200, "No reply came in time."),
    "failed": Code(201, "The client failed. The cause is in the device's log."),
    "config": Code(202, "The device cannot work with these settings. Its log says why."),
    "data": Code(203, "The device's data does not fit the program. Its log says where."),
    "non-finite": Code(204, "Training met a value that is not finite. Try a lower rate."),
    "program": Code(205, "The device cannot use the program. Its log says why."),
    "state": Code(206, "The device cannot use or keep its state. Its log says why."),
    "update": Code(207, "The update does not fit the request."),
    "range": Code(208, "SecAgg+ would clip the update. Raise max_value or max_examples."),
}
PASSING = {"declined", "not-ready", "battery", "temperature", "no-data", "dropped", "lost"}
"""The failures that waiting may cure."""
LOST = Refusal(CODES["lost"].words)
_BY_NUMBER = {code.number: name for name, code in CODES.items()}
_FLOWERS_LOST = (3, 4, 5)  # The request, the reply or the node is unavailable.


def code_of(number: int) -> str:
    """The code for the number in an `Error`, which may be one of Flower's own."""
    return _BY_NUMBER.get(number, "lost" if number in _FLOWERS_LOST else "failed")


def may_have_worked(code: str) -> bool:
    """Whether a client that failed so may have spent privacy on the request."""
    return code not in CODES or 200 <= CODES[code].number < 300
