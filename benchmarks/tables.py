"""The results of `benchmarks.step` as Markdown tables and a chart."""

import itertools
import statistics

import numpy as np


def _ratios(samples, name):
    """A peer's time over eager's, round by round."""
    return [time / eager for time, eager in zip(samples[name], samples["eager"], strict=False)]


def _ratio(samples, name):
    low, middle, high = np.percentile(_ratios(samples, name), [25, 50, 75])
    digits = 2 if middle < 10 else 0
    return f"{middle:.{digits}f} ±{(high - low) / 2:.{digits}f}"


def _mean_ratio(rows, name):
    if not all(name in row["train"] for row in rows):
        return ""
    medians = (statistics.median(_ratios(row["train"], name)) for row in rows)
    return f"{statistics.geometric_mean(medians):.2f}"


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"### {title}\n\n" + "\n".join("| " + " | ".join(line) + " |" for line in lines)


def _speed(rows, peak):
    names, lines = list(rows[0]["facts"])[1:], []
    for row in rows:
        train, facts = row["train"], row["facts"]
        cells = [facts[name].get("failed") or _ratio(train, name) for name in names]
        rate = "fedet" in train and facts["fedet"]["flops"] / statistics.median(train["fedet"])
        eager = f"{statistics.median(train['eager']) * 1e3:.1f}"
        lines.append([f"`{row['model']}`", eager, *cells, f"{rate / peak / row['threads']:.0%}"])
    means = [_mean_ratio(rows, name) for name in names]
    title = f"Batch {rows[0]['batch']}, {rows[0]['threads']} thread(s)"
    header = ["Model", "Eager, ms", *names, "fedet's share of peak"]
    return table(title, header, [*lines, ["Geometric mean", "", *means, ""]])


def _rest(rows):
    def megabytes(row, name, key):
        value = row["facts"].get(name, {}).get(key)
        return "" if value is None else f"{value / 1e6:.1f}"

    names = list(rows[0]["facts"])
    lines = [
        [
            f"`{row['model']}`",
            _ratio(row["evaluate"], "fedet") if "fedet" in row["evaluate"] else "",
            *(megabytes(row, name, "working") for name in ("fedet", "stock")),
            *(megabytes(row, name, "peak") for name in names),
        ]
        for row in rows
    ]
    header = ["Model", "Evaluation over eager's", "Working MB: fedet", "stock"]
    return table("Evaluation and memory", [*header, f"Peak MB: {names[0]}", *names[1:]], lines)


def _groups(results):
    def key(row):
        return -row["batch"] if isinstance(row["batch"], int) else 0, row["threads"]

    return [list(rows) for _, rows in itertools.groupby(sorted(results["rows"], key=key), key)]


def markdown(results):
    parts = [_speed(rows, results["peak"]) for rows in _groups(results)]
    parts.append(_rest([row for row in results["rows"] if "evaluate" in row]))
    return "\n\n".join(
        [f"Matrix-product peak: {results['peak'] / 1e9:.0f} GFLOP/s a thread.", *parts]
    )


def chart(results, path):
    from matplotlib.figure import Figure

    rows = _groups(results)[0]
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(list(rows[0]["facts"])[1:], "osv^D", strict=False):
        ratios = [
            statistics.median(_ratios(r["train"], name)) if name in r["train"] else np.nan
            for r in rows
        ]
        style = {"markersize": 9, "zorder": 3} if name == "fedet" else {"fillstyle": "none"}
        axes.plot(ratios, [row["model"] for row in rows], marker, label=name, **style)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="Time of a step over eager PyTorch's (left of 1 is faster)")
    ticks = [0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, map(str, ticks))
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
