"""Answers a run of jobs, and sums their updates where the server has given leave."""

from collections.abc import Iterable, Iterator, Sequence

from fedet.server.folding import GROUP, PartialSum
from fedet.simulation.codec import decode_message
from fedet.simulation.grid import App, Job, Outcome, answer_job, run_job, serialised


def run_jobs(app: App, jobs: Iterable[Job]) -> Iterator[list[Outcome]]:
    """The outcomes in order. Those that share a sum come together, and all others one by one."""
    return (run_group(app, group) for group in in_groups(jobs))


def in_groups(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Each run of jobs that begins a group of the server's, and each other job by itself."""
    group: list[Job] = []
    for job in jobs:
        if group and not (group[0].position % GROUP == 0 and follows(group[-1], job)):
            yield group
            group = []
        group.append(job)
    if group:
        yield group


def follows(last: Job, job: Job) -> bool:
    """Whether `job` is the next of `last`'s group."""
    is_next = job.position == last.position + 1 and job.position % GROUP != 0
    return is_next and job.fold is not None and job.fold is last.fold


def run_group(app: App, jobs: Sequence[Job]) -> list[Outcome]:
    """The outcomes of one of the lists that `in_groups` gives."""
    if (fold := jobs[0].fold) is None or len(jobs) == 1:  # A sum is twice the size of an update.
        return [run_job(app, job) for job in jobs]
    total, outcomes = PartialSum(fold), []
    body = request = None
    for job in jobs:
        if request is None or job.message.body is not body:
            body, request = (
                job.message.body,
                decode_message(job.message),
            )  # The app changes its own.
        answer, folded = answer_job(app, job), None
        if answer.reply.has_content() and answer.seconds <= fold.timeout:
            folded = total.add(request, answer.reply.content)
        if folded is None:
            outcomes.append(serialised(job, answer))
        else:
            outcomes.append(Outcome(job.node, None, answer.state, answer.seconds, folded))
    return outcomes
