"""The lines of a round's record that say what went otherwise than planned on the clients."""

from collections import Counter
from collections.abc import Sequence

from fedet.server.flower.replies import unlike_metrics
from fedet.server.reply import Reply


def notes_on(replies: Sequence[Reply]) -> list[str]:
    stops = Counter(r.details.stop_reason for r in replies if r.details and r.details.stop_reason)
    notes = [f"{n} client(s) stopped early: {reason}." for reason, n in stops.most_common(3)]
    undefined = Counter(name for reply in replies for name in reply.undefined)
    for name, count in undefined.most_common(3):
        first = next(reply for reply in replies if name in reply.undefined)
        notes.append(
            f"The metric {name!r:.80} is undefined on {count} client(s), which its mean leaves "
            f"out. {first.why_undefined(name)}".rstrip()
        )
    if withheld := unlike_metrics(replies) - undefined.keys():
        notes.append(
            f"The strategy was not given the metrics {sorted(withheld)}, because the clients do "
            "not all report them alike."
        )
    return notes
