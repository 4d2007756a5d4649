"""Runs the Python samples of the README and of every docs page, and follows their links.

A page's blocks run in order as one script, in a fresh process and an empty folder. A comment on
the line before a block changes that:

    <!-- test: skip (the reason) -->    only compile it
    <!-- test: file app/client.py -->   write it to that file; this works for any language
    <!-- test: pytest -->               run it with pytest
    <!-- test: shell -->                run it in the page's one shell, after all the Python

Set-up that readers need not see goes in a comment whose first line is `<!-- test: setup`.
"""

import os
import re
import runpy
import socket
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]

PIECE = re.compile(
    r"^<!-- test: setup\n(?P<setup>.*?)^-->"
    r"|^(?: *<!-- test: (?P<directive>[^\n]*?) -->\n+)?"
    r"(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```",
    re.DOTALL | re.MULTILINE,
)
# Each piece keeps its page's name and line numbers, so a traceback points into the docs.
DRIVER = """
import pathlib as _pathlib, subprocess as _subprocess, sys as _sys

for _action, _target, _code in {steps!r}:
    if _action == "run":
        exec(compile(_code, _target, "exec"))
        continue
    _pathlib.Path(_target).parent.mkdir(parents=True, exist_ok=True)
    _pathlib.Path(_target).write_text(_code, encoding="utf-8")
    if _action == "pytest":
        _subprocess.run([_sys.executable, "-m", "pytest", "-q", _target], check=True)
"""
STOP_JOBS = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"


def steps_of(page):
    """What to do with a page, as `(action, file name, code)`. Every sample must compile."""
    text, steps, understood = page.read_text(encoding="utf-8"), [], 0
    for piece in PIECE.finditer(text):
        part = "code" if piece["setup"] is None else "setup"
        line, code = text.count("\n", 0, piece.start(part)), textwrap.dedent(piece[part])
        directive, in_place = piece["directive"], "\n" * line + code
        is_python = part == "setup" or piece["language"] in ("python", "py")
        understood += part == "setup" or directive is not None
        if is_python:
            compile(in_place, str(page), "exec")
        if directive is None:
            steps += [("run", str(page), in_place)] if is_python else []
        elif directive == "pytest":
            steps.append(("pytest", f"test_line_{line}.py", code))
        elif directive == "shell":
            steps.append(("shell", "", code))
        elif directive.startswith("file "):
            steps.append(("write", directive.removeprefix("file "), code))
        else:
            assert re.fullmatch(r"skip \(.+\)", directive), f"{page}:{line}: {directive!r}"
    assert understood == len(re.findall(r"^ *<!-- test:", text, re.MULTILINE)), (
        f"{page} has a test comment that stands before no block"
    )
    return steps


def run_samples(page, folder):
    script, steps = folder / "samples_of_the_page.py", steps_of(page)
    shell = "".join(code for action, _, code in steps if action == "shell")
    steps = [step for step in steps if step[0] != "shell"]
    script.write_text(DRIVER.format(steps=steps), encoding="utf-8")
    options = {"cwd": folder, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, script.name], timeout=1800, **options)
    if done.returncode or not shell:
        return done
    with socket.create_server(("127.0.0.1", 0)) as free:
        shell = shell.replace("8000", str(free.getsockname()[1]))
    path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    command = ["timeout", "600", "bash", "-ec", STOP_JOBS + shell]
    return subprocess.run(command, env=environment, **options)


def anchors_of(page):
    prose = PIECE.sub("", page.read_text(encoding="utf-8"))
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.mark.slow
@each_page
def test_the_samples_run(page, tmp_path):
    done = run_samples(page, tmp_path)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


@each_page
def test_the_samples_compile_and_the_links_lead_somewhere(page):
    steps_of(page)
    prose = re.sub(r"`[^`\n]*`", "", PIECE.sub("", page.read_text(encoding="utf-8")))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_a_broken_sample_is_found_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "<!-- test: setup\na = 1\n-->\n"
        "<!-- test: file helper.py -->\n```python\nb = 2\n```\n"
        "<!-- test: skip (it would end the script) -->\n```python\nexit()\n```\n"
        "```python\nfrom helper import b\nraise ValueError(a + b)\n```\n"
    )
    done = run_samples(page, tmp_path)
    assert 'page.md", line 14' in done.stderr
    assert "ValueError: 3" in done.stderr


def test_the_reference_is_that_of_the_docstrings():
    writer = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["page"](), "Run `make docs`."
