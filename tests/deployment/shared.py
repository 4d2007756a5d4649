"""A fleet with Flower's own SuperLink on its database, and one run that executes functions."""

import pickle
import shutil
import subprocess
import sys

import cloudpickle
import numpy as np

import fedet
from tests import fleet
from tests.deployment.conftest import APP, PARTS, loopback

NODES = ("files", "app1", "app2")

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Only:
    """A grid with some of its nodes."""

    def __init__(self, grid, ids):
        self.grid, self.ids = grid, ids

    def __getattr__(self, name):
        return getattr(self.grid, name)

    def get_node_ids(self):
        return [node for node in self.grid.get_node_ids() if node in self.ids]


class SharedFleet(loopback.Fleet):
    """Its nodes hold `PARTS`.

    The first runs on flags alone, and connects to Flower's SuperLink. The others run the tests'
    app, and connect to `fedet fleet serve`.
    """

    def open(self):
        self.link_port, self.jobs = loopback.free_port(), self._home("run")
        self.ids = self.add(*NODES)
        self.serve()
        self.start(
            "link", self.bin / "flower-superlink", "--host", "127.0.0.1", "--port", self.link_port,
            "--database", self.hub / "link.db", "--ssl-ca-certfile", self.hub / "ca.crt",
            "--ssl-certfile", self.hub / "server.pem", "--ssl-keyfile", self.hub / "server.pem",
            "--enable-supernode-auth", "--disable-runtime-dependency-installation",
        )  # fmt: skip
        (self._home("flwr") / "config.toml").write_text(
            f'[superlink]\ndefault = "fleet"\n[superlink.fleet]\n'
            f'address = "127.0.0.1:{self.link_port}"\nroot-certificates = "{self.hub}/ca.crt"\n'
        )
        self.wait_until(lambda: loopback.listens(self.link_port), needs="link")
        self.start_run("colour='blue'")
        for node, part in zip(NODES, PARTS, strict=True):
            self.give(node, part)
            self.start_own(node)

    def flwr(self, *arguments):
        command = [self.bin / "flwr", *arguments]
        return subprocess.check_output(command, env=self._environment("flwr"), text=True)

    def start_run(self, config):
        config += f" run-dir='{self.jobs}'"
        self.start("flwr", self.bin / "flwr", "run", APP, "-c", config, "--stream")

    def wait_until(self, condition, seconds=600, *, needs="link"):
        super().wait_until(condition, seconds, needs=needs if needs in self.processes else "serve")

    def give(self, node, part):
        for split in ("train", "test"):
            (folder := self._home(node) / "data" / split).mkdir(parents=True)
            for name, array in zip("xy", part, strict=True):
                np.save(folder / name, array)

    def start_own(self, node):
        data = self._home(node) / "data"
        if node == "files":
            options = "--train", data / "train", "--test", data / "test"
            options += "--superlink", f"127.0.0.1:{self.link_port}"
        else:
            shutil.copytree(APP / "jobs_app", data.with_name("jobs_app"), dirs_exist_ok=True)
            options = "--app", "jobs_app.client:app", "--node-config", f"data='{data}'"
        self.start_node(node, *options, "--heartbeat", 10, "--idle-seconds", 4)

    def submit(self, function):
        (self.jobs / "next").write_bytes(cloudpickle.dumps(function))
        (self.jobs / "next").rename(self.jobs / "job")

    def outcome(self):
        self.wait_until((path := self.jobs / "outcome").exists, 400)
        outcome = pickle.loads(path.read_bytes())
        path.unlink()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def begin(self, nodes=NODES, program=None, **options):
        """Start `server_app` on these nodes. `outcome` then gives its result."""
        ids, program = [self.ids[node] for node in nodes], program or fleet.program()
        options = {
            "rounds": 1,
            "config": fleet.IN_ORDER,
            "timeout": 200,
            "deliver": False,
        } | options

        def job(grid, context):
            server = fedet.server_app(program, min_clients=len(ids), **options)
            server(Only(grid, ids), context)
            return server.result

        self.submit(job)

    def train(self, *arguments, **options):
        self.begin(*arguments, **options)
        return self.outcome()

    def hold(self, node, seconds, steps=()):
        """Make the node's next request take longer. Returns a check that it has begun."""
        (path := self.folder / node / "hold").write_text(" ".join(map(str, [seconds, *steps])))
        return lambda: not path.exists()

    def failures(self, record):
        names = {number: node for node, number in self.ids.items()}
        return {names[failure.client]: failure.reason for failure in record.failures}
