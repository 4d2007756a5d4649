"""The codes of failures. A real device's error leaves as a code, with the fixed words below."""

from typing import NamedTuple


class Code(NamedTuple):
    """`number` is the code in Flower's `Error`. Waiting does not cure a `lasting` failure."""

    number: int
    lasting: bool
    words: str


def _lasting(number: int, words: str) -> Code:
    return Code(number, True, words)


def _passing(number: int, words: str) -> Code:
    return Code(number, False, words)


CODES = {
    # These come before the client has used its data, so they cost no privacy.
    "declined": _passing(100, "The device declines to work now."),
    "not-ready": _passing(101, "The device declines: its owner's ready check says no."),
    "battery": _passing(102, "The device declines: it is on battery, or its battery is low."),
    "temperature": _passing(103, "The device declines: it is too hot."),
    "no-data": _passing(104, "The device has no examples for this work."),
    "dropped": _passing(105, "The client dropped out."),
    "limits": _lasting(110, "The program is beyond the device's limits of size or memory."),
    "not-approved": _lasting(111, "The device's owner has not approved this program."),
    "needs-secagg": _lasting(
        112,
        "The device requires SecAgg+ with strong masks. Run fedet.server_app with "
        "secagg=fedet.SecAgg().",
    ),
    "needs-dp": _lasting(113, "The device requires DP, and its app has none."),
    "private": _lasting(114, "The device keeps this to itself, since nothing would protect it."),
    "budget": _lasting(115, "The device has too little of its privacy budget left."),
    "classes": _lasting(
        116,
        "Under DP the device does not name its classes. Export the program on its table.",
    ),
    "other-program": _lasting(120, "The device has another program. Give both the same .pte."),
    "personal": _lasting(121, "The device and the server need the same personal= patterns."),
    "algorithm": _lasting(122, "The device and the server need the same algorithm=."),
    "arrays": _lasting(123, "The request's arrays do not fit the device's program."),
    "columns": _lasting(124, "The device's table has other columns or classes than the run."),
    "old-device": _lasting(125, "The device cannot read the request. Upgrade fedet on the device."),
    "old-server": _lasting(
        126, "The device cannot serve the request. Upgrade fedet on the server."
    ),
    "no-program": _lasting(
        404,
        "This client lacks the program. Run fedet.server_app, which sends it, or put it on the "
        "device with `fedet install`.",
    ),
    # These may come after it has.
    "lost": _passing(200, "No reply came in time."),
    "failed": _lasting(201, "The client failed. The cause is in the device's log."),
    "config": _lasting(202, "The device cannot work with these settings. Its log says why."),
    "data": _lasting(203, "The device's data does not fit the program. Its log says where."),
    "non-finite": _lasting(204, "Training met a value that is not finite. Try a lower rate."),
    "program": _lasting(205, "The device cannot use the program. Its log says why."),
    "state": _lasting(206, "The device cannot use or keep its state. Its log says why."),
    "update": _lasting(207, "The update does not fit the request."),
    "range": _lasting(208, "SecAgg+ would clip the update. Raise max_value or max_examples."),
}
_BY_NUMBER = {code.number: name for name, code in CODES.items()}
_FLOWERS_LOST = (3, 4, 5)  # The request, the reply or the node is unavailable.


def code_of(number: int) -> str:
    """The code for the number in an `Error`, which may be one of Flower's own."""
    return _BY_NUMBER.get(number, "lost" if number in _FLOWERS_LOST else "failed")


def may_have_worked(code: str) -> bool:
    """Whether a client that failed so may have spent privacy on the request."""
    return code not in CODES or 200 <= CODES[code].number < 300
