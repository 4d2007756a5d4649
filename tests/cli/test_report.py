import html.parser
import os
import re
import shutil
import subprocess

import pytest

import fedet
from fedet.cli.report import report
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
    result = fleet.simulate(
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
    ):
        assert text in page.texts
    assert page.tags.count("svg") == page.tags.count("figure") == 12
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)


def assert_text_stayed_text(page):
    assert not {"script", "img"} & set(page.tags)
    for prefix in ("", "key ", "value ", "metric ", "reason </td><script>"):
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


def test_mistakes_are_refused(runs, tmp_path):
    with pytest.raises(fedet.FedetError, match=re.escape(f"{tmp_path}/history.jsonl")):
        report([tmp_path], tmp_path / "report.html")
    with pytest.raises(fedet.FedetError, match=r"must end in \.html"):
        report([runs[0] / "bare"], runs[0] / "bare" / "history.jsonl")
