"""``python -m tests.compiler.ops.sweep``: a line for each difference, then the totals."""

import argparse
import gc
import multiprocessing
import re
import signal
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from tests.compiler.ops.sweep.database import OPERATORS, cases
from tests.compiler.ops.sweep.judge import Verdict, judge

DTYPES = "float32", "int64", "int32", "uint8", "bool", "float64", "float16", "bfloat16"
_SECONDS = 120


def worst(name, dtype, options):
    """The worst verdict on the samples of one operator, or None if none is in scope."""
    signal.alarm(_SECONDS)
    dtype = getattr(torch, dtype)
    chosen = cases(name, dtype, options.samples, options.seed)
    verdicts = [judge(case, dtype, optimize=not options.no_delegate) for case in chosen]
    signal.alarm(0)
    return max(verdicts, key=lambda pair: list(Verdict).index(pair[0]), default=None)


def sweep(names, dtype, options):
    """Runs in a child process, because a kernel may abort."""
    pool = None
    for name in names:
        pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            result = pool.submit(worst, name, dtype, options).result()
        except BrokenProcessPool:
            pool, result = None, (Verdict.CRASHES, "the process died")
        except Exception as error:
            result = Verdict.CRASHES, repr(error)
        if result:
            yield name, *result
    if pool:
        pool.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=".*", help="a pattern for whole names of operators")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=3, help="for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-delegate", action="store_true", help="as with optimize=False")
    options = parser.parse_args()
    torch.set_num_threads(1)
    judge(cases("add", torch.float32, 1)[0], torch.float32)  # Children inherit what it imports.
    gc.freeze()
    names, totals = [name for name in OPERATORS if re.fullmatch(options.only, name)], {}
    for dtype in options.dtypes:
        totals[dtype] = Counter()
        for name, verdict, reason in sweep(names, dtype, options):
            totals[dtype][verdict] += 1
            if verdict != Verdict.MATCHES:
                print(f"{verdict} {dtype} {name}: {' '.join(reason.split()):.300}", flush=True)
    for dtype, counts in totals.items():
        parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict)
        print(f"{dtype}, {counts.total()} operators: {parts}")
    return int(any(c[Verdict.SILENT] or c[Verdict.CRASHES] for c in totals.values()))


if __name__ == "__main__":
    raise SystemExit(main())
