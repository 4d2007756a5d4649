"""A SuperLink and its nodes on this machine, with TLS and node authentication."""

import contextlib
import json
import os
import socket
import subprocess
import sysconfig
import time
from pathlib import Path

import psutil
from keys import write_certificates, write_node_key

APP = Path(__file__).parent / "app"
HOST = "127.0.0.1"


class Fleet:
    """Processes, each in a subfolder of `folder` with its output in `log.txt`.

    Leaving the `with` block stops all that was started.

    Args:
        folder: Holds what `prepare` wrote, and gets the keys, logs and state.
        device_env: An environment from `deploy/install.sh` for the nodes. The default is this one.
    """

    def __init__(self, folder, device_env=None):
        self.folder = Path(folder).resolve()
        self.processes = {}
        self._bin = Path(sysconfig.get_path("scripts"))
        self._node_bin = Path(device_env).resolve() / "bin" if device_env else self._bin
        self.port = free_port()
        write_certificates(self.folder)
        self._home("flwr").joinpath("config.toml").write_text(
            '[superlink]\ndefault = "fleet"\n\n[superlink.fleet]\n'
            f'address = "{HOST}:{self.port}"\n'
            f"root-certificates = {_toml(self.folder / 'ca.crt')}\n",
            encoding="utf-8",
        )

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

    def start_link(self, *, simulation=False, database=True):
        self.start(
            "link", self._bin / "flower-superlink",
            "--host", HOST, "--port", self.port,
            "--ssl-ca-certfile", self.folder / "ca.crt",
            "--ssl-certfile", self.folder / "server.pem",
            "--ssl-keyfile", self.folder / "server.key",
            *(["--database", self._home("link") / "state.db"] if database else []),
            "--disable-runtime-dependency-installation",
            "--simulation" if simulation else "--enable-supernode-auth",
        )  # fmt: skip
        self.wait_until(lambda: _listens(self.port), needs="link")

    def register(self, node):
        """Let a node in, and return its id."""
        reply = self.flwr("supernode", "register", self._key(node).with_suffix(".pub"))
        return int(reply["node-id"])

    def start_node(self, node, *options, supernode=False, port=None):
        """Start `fedet node`, or Flower's SuperNode, which runs the app that the server sends.

        Args:
            options: Flags in place of those that name the example's data and personal tensors.
            port: That of a proxy in front of the SuperLink.
        """
        home = self._home(node)
        if supernode:
            command = [self._node_bin / "flower-supernode", "--host", HOST, "--port", free_port()]
        else:
            command = [self._node_bin / "fedet", "node"]
            data = ["--train", home / "data/train", "--test", home / "data/test"]
            options = options or (*data, "--personal", "norm.*")
        self.start(
            node, *command, *options,
            "--superlink", f"{HOST}:{port or self.port}",
            "--root-certificates", self.folder / "ca.crt",
            "--auth-supernode-private-key", self._key(node),
            "--node-config", f"fedet-device={_toml(home / 'device')} data={_toml(home / 'data')}",
        )  # fmt: skip

    def start_run(self, config, *options, app=APP):
        """`flwr run` the app, with `config` in place of its defaults."""
        config = {"program": self.folder / "model.pte", "run-dir": self.folder / "run", **config}
        path = self._home("flwr") / "run.toml"
        lines = [f"{key} = {_toml(value)}\n" for key, value in config.items()]
        path.write_text("".join(lines), encoding="utf-8")
        self.start("flwr", self._bin / "flwr", "run", app, "-c", path, "--stream", *options)

    def wait_for_run(self, seconds=900):
        self.wait_until(lambda: self.processes["flwr"].poll() is not None, seconds, needs="link")

    def rounds(self, run="run"):
        """The record of each finished round, as a dict."""
        path = self.folder / run / "history.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [line for line in map(json.loads, lines) if line["type"] == "round"]

    def flwr(self, *arguments):
        """The answer to one `flwr` command."""
        command = [self._bin / "flwr", *arguments, "--format", "json"]
        environment = self._environment("flwr", self._bin)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        if done.returncode or not (reply := json.loads(done.stdout))["success"]:
            raise RuntimeError(f"flwr {arguments[0]} failed:\n{done.stdout}{done.stderr}")
        return reply

    def log(self, name):
        return (self.folder / name / "log.txt").read_text(errors="replace")

    def wait_until(self, condition, seconds=600, *, needs="flwr"):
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
            time.sleep(0.2)

    def kill(self, name):
        """End a process and all below it at once, as a power cut would."""
        process = self.processes.pop(name)
        if process.poll() is None:
            _kill_family(psutil.Process(process.pid))
            process.wait(60)

    def start(self, name, program, *arguments):
        """Start any program as a part of the fleet."""
        if name in self.processes:
            self.kill(name)
        with (self._home(name) / "log.txt").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                [program, *map(str, arguments)],
                cwd=self._home(name),
                env=self._environment(name, program.parent),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _environment(self, name, scripts):
        return os.environ | {
            # Flower finds its own commands on PATH.
            "PATH": f"{scripts}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
            # A SuperNode starts Python for each message, and PyTorch takes seconds to import.
            "FEDET_RUNTIME": os.environ.get("FEDET_RUNTIME", "lean"),
            "FLWR_HOME": str(self._home(name)),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "NO_PROXY": HOST,
            "no_proxy": HOST,
            "PYTHONUNBUFFERED": "1",
        }

    def _home(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def _key(self, node):
        if not (path := self._home(node) / "key").exists():
            write_node_key(path)
        return path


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


def _toml(value):
    return json.dumps(value, default=str, ensure_ascii=False)


def free_port():
    with socket.create_server((HOST, 0)) as server:
        return server.getsockname()[1]


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
