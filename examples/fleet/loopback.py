"""A fleet on this machine, run by the `fedet fleet` commands."""

import contextlib
import json
import os
import socket
import subprocess
import sysconfig
import time
from pathlib import Path

import psutil

HOST = "127.0.0.1"


class Fleet:
    """Processes, each in a subfolder of `folder` with its output in `log.txt`.

    Leaving the `with` block stops all that was started.

    Args:
        folder: Holds what `prepare` wrote, and gets the hub, the invites, the logs and the state.
        device_env: An environment from `deploy/install.sh` for everything. The default is this one.
    """

    def __init__(self, folder, device_env=None):
        self.folder = Path(folder).resolve()
        self.processes, self.port, self.hub = {}, free_port(), self.folder / "hub"
        scripts = sysconfig.get_path("scripts")
        self.bin = Path(device_env).resolve() / "bin" if device_env else Path(scripts)
        self.command("init", "--host", HOST, "--port", self.port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.kill(name)
        # An interrupt inside Popen leaves a child that never reached `processes`.
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if Path(child.cwd()).parent == self.folder:
                    _kill_family(child)

    def command(self, name, *arguments):
        """The output of `fedet fleet NAME hub ARGUMENTS`."""
        command = [self.bin / "fedet", "fleet", name, self.hub, *map(str, arguments)]
        options = {"env": self._environment("hub"), "capture_output": True, "text": True}
        done = subprocess.run(command, cwd=self.folder, timeout=900, **options)
        if done.returncode:
            raise RuntimeError(f"fedet fleet {name} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def status(self):
        return json.loads(self.command("status", "--json"))

    def add(self, *nodes):
        """Let nodes in. Returns the id of each that the fleet has."""
        self.command("add", *nodes)
        return {device["name"]: int(device["id"]) for device in self.status()["devices"]}

    def serve(self):
        self.start("serve", self.bin / "fedet", "fleet", "serve", self.hub)
        self.wait_until(lambda: listens(self.port))

    def start_node(self, node, *options):
        """`options` replace the flags that name the example's data and personal tensors."""
        data = "--train", "data/train", "--test", "data/test", "--personal", "norm.*"
        invite = self.folder / "invites" / f"{node}.invite"
        flags = "--join", invite, "--device", "device", *(options or data)
        self.start(node, self.bin / "fedet", "node", *flags)

    def start_supernode(self, node, personal="norm.*"):
        """Flower's own node, with a key that is made on the device."""
        home, fedet = self._home(node), self.bin / "fedet"
        public = subprocess.check_output([fedet, "fleet", "key", home / "device"])
        (home / "key.pub").write_bytes(public)
        self.command("add", node, "--public-key", home / "key.pub")
        config = {"fedet-device": home / "device", "personal": personal, "data": home / "data"}
        config |= {split: home / "data" / split for split in ("train", "test")}
        self.start(
            node, self.bin / "flower-supernode", "--host", HOST, "--port", free_port(),
            "--superlink", f"{HOST}:{self.port}", "--root-certificates", self.hub / "ca.crt",
            "--auth-supernode-private-key", home / "device" / "node.key",
            "--node-config", " ".join(f"{key}='{value}'" for key, value in config.items()),
        )  # fmt: skip

    def start_training(self, *options, program="model.pte"):
        arguments = "fleet", "train", self.hub, self.folder / program, *options
        self.start("train", self.bin / "fedet", *arguments)

    def rounds(self, run=1):
        """The record of each finished round, as a dict."""
        path = self.hub / "runs" / str(run) / "history.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [line for line in map(json.loads, lines) if line["type"] == "round"]

    def log(self, name):
        return (self.folder / name / "log.txt").read_text(errors="replace")

    def wait_until(self, condition, seconds=600, *, needs="serve"):
        """Wait for `condition()`, as long as the process named `needs` runs."""
        deadline = time.monotonic() + seconds
        while True:
            ended = self.processes[needs].poll() is not None
            if condition():
                return
            if ended or time.monotonic() > deadline:
                logs = (f"--- {name}\n{self.log(name)[-2000:]}" for name in self.processes)
                cause = f"{needs} has ended" if ended else f"{seconds} s have passed"
                raise RuntimeError("\n".join([f"Gave up waiting: {cause}.", *logs]))
            time.sleep(0.1)

    def kill(self, name):
        """End a process and all below it at once, as a power cut would."""
        process = self.processes.pop(name)
        if process.poll() is None:
            _kill_family(psutil.Process(process.pid))
            process.wait(60)

    def start(self, name, program, *arguments, cwd=None):
        """Start any program as a part of the fleet."""
        if name in self.processes:
            self.kill(name)
        with (self._home(name) / "log.txt").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [program, *map(str, arguments)],
                cwd=cwd or self._home(name),
                env=self._environment(name),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _environment(self, name):
        return os.environ | {
            # Flower finds its own commands on PATH.
            "PATH": f"{self.bin}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            # A SuperNode starts Python for each message, and PyTorch takes seconds to import.
            "FEDET_RUNTIME": os.environ.get("FEDET_RUNTIME", "lean"),
            "FLWR_HOME": str(self.folder / name),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "NO_PROXY": HOST,
            "no_proxy": HOST,
            "PYTHONUNBUFFERED": "1",
        }

    def _home(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name


def _kill_family(process):
    """Flower gives some children sessions of their own, so a process group misses them."""
    family = [process]
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.suspend()
            family += member.children()
    for member in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
