"""Flower's simulation imports a ServerApp and a ClientApp on two threads at once."""

import subprocess
import sys

SCRIPT = """
import sys

early = []

def watch(event, arguments):
    if event == "import" and arguments[0].startswith("fedet.") and arguments[0].count(".") > 1:
        if ".".join(arguments[0].split(".")[:2]) not in sys.modules:
            early.append((entry, arguments[0]))

sys.addaudithook(watch)
entries = [f"import fedet.{name}" for name in ("algorithms", "data", "optim", "program")]
entries += [f"from fedet import {name}" for name in ("client_app", "server_app", "simulate")]
for entry in entries:
    for name in [name for name in sys.modules if name.split(".")[0] == "fedet"]:
        del sys.modules[name]
    exec(entry)
assert not early, early
"""


def test_no_module_is_imported_before_its_package():
    """Then no thread holds a module's lock while it waits for the package that needs the module."""
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
