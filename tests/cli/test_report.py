import dataclasses
import html.parser
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import fedet
from fedet.cli.report import report
from fedet.report import page as report_page
from fedet.report import tables
from fedet.report.groups import by_seed
from tests import fleet

PARTS = fleet.partitions()
MARKUP = "<img src=x onerror=alert(1)> $\\frac$ & {{ 7 * 7 }}"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A bare run, and one that has everything, with markup wherever a user can put text."""

    def complain(message, context, call_next):
        if context.node_id == 2:
            raise fedet.DataError(f"reason </td><script>{MARKUP}")
        return call_next(message, context)

    folder = tmp_path_factory.mktemp("runs")
    fleet.simulate(run_dir=folder / "bare", rounds=1)
    users = np.repeat([f"user {MARKUP}", "ward 2", "ward 3"], 10)
    result = fleet.simulate(
        fedet.data.by_user(fleet.examples(30), users),
        run_dir=folder / MARKUP,
        rounds=3,
        config={"lr": 0.25, f"key {MARKUP}": f"value {MARKUP}"},
        test=PARTS[0],
        client_tests=PARTS,
        metrics={f"metric {MARKUP}": lambda *_: 0.5},
        speeds=10,
        mods=[complain],
    )
    report([folder / "bare", folder / MARKUP / "history.jsonl"], folder / "report.html")
    return folder, result


def test_the_page_compares_the_runs(runs):
    folder, result = runs
    page = Page((folder / "report.html").read_text())
    for text in (
        "bare",
        f"{result.history[-1].metrics['accuracy']:.4f}",
        "accuracy against bytes uploaded",
        "accuracy against simulated time",
        "accuracy of each client in the last round",
        "config lr",
        "0.25",
        "ward 2",
    ):
        assert text in page.texts
    assert page.tags.count("svg") == page.tags.count("figure") == 12
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)


def test_the_page_follows_the_score_and_has_no_empty_column(runs):
    run = fedet.load_run(runs[0] / MARKUP)
    untimed = tuple(dataclasses.replace(record, simulated_seconds=None) for record in run.history)
    page = Page(report_page.render({"a": dataclasses.replace(run, history=untimed)}, score="loss"))
    assert "loss of each client in the last round" in page.texts
    assert "To the target" in page.texts and "Simulated time" not in page.texts


def assert_text_stayed_text(page):
    assert not {"script", "img"} & set(page.tags)
    for prefix in ("", "key ", "value ", "metric ", "user ", "reason </td><script>"):
        assert any(text.removeprefix("config ") == prefix + MARKUP for text in page.texts), prefix


def test_users_text_stays_text(runs):
    assert_text_stayed_text(Page((runs[0] / "report.html").read_text()))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_agrees(runs, tmp_path):
    flags = ["--headless", "--disable-gpu", "--no-first-run", f"--user-data-dir={tmp_path}"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    flags += ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = ["chromium", *flags, "--dump-dom", (runs[0] / "report.html").as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert_text_stayed_text(Page(done.stdout))


def test_runs_of_one_name_and_a_run_with_no_round(runs, tmp_path):
    first_line = (runs[0] / "bare" / "history.jsonl").read_text().splitlines()[0]
    for parent in "ab":
        (tmp_path / parent / "run").mkdir(parents=True)
        (tmp_path / parent / "run" / "history.jsonl").write_text(first_line)
    report([tmp_path / "a" / "run", tmp_path / "b" / "run"], tmp_path / "report.html")
    assert {"a/run", "b/run"} <= set(Page((tmp_path / "report.html").read_text()).texts)


def saved(seed, accuracies=(), rates=(), labels=(), **settings):
    history = tuple(
        fedet.RoundRecord(
            round=number,
            updated=True,
            metrics={"accuracy": accuracy},
            bytes_up=1000,
            bytes_down=2_000_000,
            simulated_seconds=10.0,
        )
        for number, accuracy in enumerate(accuracies, start=1)
    )
    settings = {"seed": seed, "program": "a", "config": {"lr": 0.1}} | settings
    configs = {number: {"lr": lr, "seed": seed} for number, lr in enumerate(rates, start=1)}
    return fedet.SavedRun(
        history=history, settings=settings, versions={}, labels=dict(labels), configs=configs
    )


@pytest.mark.parametrize(
    ("named", "groups"),
    [
        ({"a": saved(0), "b": saved(1, workers=2)}, {"a, b": 2}),
        ({"a": saved(0), "b": saved(0)}, {"a": 1, "b": 1}),
        ({"a": saved(0), "b": saved(1, program="b")}, {"a": 1, "b": 1}),
        ({"x-0": saved(0), "x-1": saved(1, config={"lr": 1})}, {"x-0": 1, "x-1": 1}),
        ({f"x/seed={s}": saved(s, program=s, speeds=[s]) for s in (1, 2)}, {"x": 2}),
        ({"x-0": saved(0, rates=[1, 2]), "x-1": saved(1, rates=[1, 3])}, {"x-0": 1, "x-1": 1}),
        (
            {"a": saved(0, rates=[1]), "b": saved(1, rates=[1, 2]), "c": saved(2, rates=[1, 3])},
            {"a, b": 2, "c": 1},
        ),
        ({"a": saved(0, labels={0: {0: 5}}), "b": saved(1, labels={0: {1: 5}})}, {"a": 1, "b": 1}),
        ({f"x-{s}": saved(s, labels={0: {s: 5}}) for s in (0, 1)}, {"x": 2}),
        ({f"{s}": saved(s) for s in (1, 2)}, {"1, 2": 2}),
        ({f"s0{s}_lr0.1": saved(s) for s in (0, 1)}, {"lr0.1": 2}),
        (
            {f"{d}{s}": saved(s) for s in (0, 1) for d in ("iid", "labels-")},
            {"iid": 2, "labels": 2},
        ),
    ],
)
def test_only_repeats_of_one_experiment_are_grouped(named, groups):
    assert {group.name: len(group.runs) for group in by_seed(named)} == groups


def test_schedules_are_read_from_the_history_and_shown_apart(tmp_path):
    named = {}
    for name, seed, lr in (("a", 7, 0.5), ("b", 8, 0.25)):
        schedule = {1: {"lr": lr}, 2: {"lr": lr / 2}}
        fleet.simulate(run_dir=tmp_path / name, rounds=2, seed=seed, config=schedule.get)
        named[name] = fedet.load_run(tmp_path / name)
        assert named[name].configs == schedule
    differing, _ = tables.settings(by_seed(named))
    assert ["config lr", "[0.5, 0.25]", "[0.25, 0.125]"] in differing.rows


def test_the_figures_of_a_group():
    scores = [(0.5, 0.8, 0.7), (0.4, 0.6, 0.9), (0.3, 0.4, 0.5)]
    named = {f"x-{seed}": saved(seed, each) for seed, each in enumerate(scores)}
    texts = [text for text in Page(report_page.render(named, target=0.8)).texts if text]
    assert "(3 seeds)" in texts
    at = texts.index("0.7000 ± 0.2000")
    assert texts[at + 1] == "0.7333 ± 0.2082"
    at = texts.index("2 of 3")
    assert texts[at + 1 : at + 5] == ["2.5 ± 0.7", "2.5 ± 0.7 kB", "5.0 ± 1.4 MB", "25.0 ± 7.1 s"]
    assert "Reached accuracy ≥ 0.5" in Page(report_page.render(named)).texts
    assert "(3 seeds)" not in Page(report_page.render(named, separate=True)).texts


def test_a_band_covers_the_rounds_that_all_seeds_have():
    named = {"a": saved(0, (0.5, 0.8, 0.7)), "b": saved(1, (0.3, 0.4)), "c": saved(2)}
    curve = report_page._curve(by_seed(named)[0], lambda record: record.metrics["accuracy"])
    one, two = np.std([0.5, 0.3], ddof=1), np.std([0.8, 0.4], ddof=1)
    expected = [(1, 0.4, 0.4 - one, 0.4 + one), (2, 0.6, 0.6 - two, 0.6 + two)]
    np.testing.assert_allclose(curve, expected)


def test_mistakes_are_refused(runs, tmp_path):
    with pytest.raises(fedet.FedetError, match=re.escape(f"{tmp_path}/history.jsonl")):
        report([tmp_path], tmp_path / "report.html")
    with pytest.raises(fedet.FedetError, match=r"the runs have only \['train_loss'\]"):
        report([runs[0] / "bare"], tmp_path / "report.html", score="auc")
    with pytest.raises(fedet.FedetError, match=r"must end in \.html"):
        report([runs[0] / "bare"], runs[0] / "bare" / "history.jsonl")
