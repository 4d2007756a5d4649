"""The lines of a round's record that say what went otherwise than planned."""

from collections import Counter
from collections.abc import Sequence

from fedet.server.flower.drivers import unlike_metrics
from fedet.server.flower.strategies import StrategyInfo
from fedet.server.plan import Plan
from fedet.wire.protocol import Reply

# A round is one client's if that one has this share of the weight, and these many were asked.
_DECIDING_SHARE, _MANY = 0.9, 4


def notes_on(replies: Sequence[Reply], info: StrategyInfo) -> list[str]:
    details = [reply.details for reply in replies if reply.details]
    stops = Counter(each.stop_reason for each in details if each.stop_reason)
    notes = [f"{n} client(s) stopped early: {reason}." for reason, n in stops.most_common(3)]
    for problem, count in Counter(d.problem[:300] for d in details if d.problem).most_common(3):
        notes.append(f"{count} client(s) failed under local DP, and sent only noise: {problem}")
    undefined = Counter(name for r in replies for name in r.undefined if name not in r.sums)
    for name, count in undefined.most_common(3):
        why = next(reply.undefined[name] for reply in replies if name in reply.undefined)
        notes.append(
            f"The metric {name!r:.80} is undefined on {count} client(s), which its score leaves "
            f"out. {why}".rstrip()
        )
    if withheld := unlike_metrics(replies, info) - {n for r in replies for n in r.undefined}:
        notes.append(
            f"The strategy was not given the metrics {sorted(withheld)}, because the clients do "
            "not all report them alike."
        )
    return notes


def notes_on_mean(plan: Plan, number: int, replies: Sequence[Reply], asked: int) -> list[str]:
    if (dp := plan.dp) and dp.limits and number == 1:
        kind = "correlated between rounds" if dp.noise.is_correlated else "independent"
        return [f"The noise of this run is {kind}."]
    if dp or not replies or asked < _MANY:
        return []
    largest = max(replies, key=lambda reply: reply.weight)
    if (share := largest.weight / sum(reply.weight for reply in replies)) < _DECIDING_SHARE:
        return []
    return [f"Of the {asked} clients asked, client {largest.client} had {share:.0%} of the weight."]
