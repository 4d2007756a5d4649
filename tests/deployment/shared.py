"""One SuperLink behind the supplied nginx, with one run that executes the tests' functions."""

import pickle
import shutil
import socket
import sys
from pathlib import Path

import cloudpickle
import numpy as np
from loopback import HOST, Fleet, free_port

import fedet
from tests import fleet
from tests.deployment.conftest import APP

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
PARTS = fleet.partitions()
NODES = ("files", "app1", "app2")

cloudpickle.register_pickle_by_value(sys.modules[__name__])


class Only:
    """A grid with some of its nodes."""

    def __init__(self, grid, ids):
        self.grid, self.ids = grid, ids
        self.push_messages, self.pull_messages = grid.push_messages, grid.pull_messages
        self.run = grid.run

    def get_node_ids(self):
        return [node for node in self.grid.get_node_ids() if node in self.ids]


class SharedFleet(Fleet):
    """Its nodes hold `PARTS`. The first runs on flags alone, and the others the tests' app."""

    def open(self):
        self.ids, self.proxy, self.jobs = {}, free_port(), self._home("run")
        self.start_link(database=False)
        self.start_proxy()
        self.start_run({"colour": "blue"}, app=APP)
        for node, part in zip(NODES, PARTS, strict=True):
            self.add(node, part)
            self.start_own(node)

    def add(self, node, part):
        for split in ("train", "test"):
            (folder := self._home(node) / "data" / split).mkdir(parents=True)
            for name, array in zip("xy", part, strict=True):
                np.save(folder / name, array)
        self.ids[node] = self.register(node)

    def start_proxy(self):
        site = (APP.parents[2] / "deploy" / "nginx.conf").read_text()
        site = site.replace("listen 8443", f"listen {HOST}:{self.proxy}")
        site = site.replace(":8000/", f":{self.port}/").replace("/etc/fedet", str(self.folder))
        home = self._home("nginx")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (home / "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; events {}\n"
            f"http {{ access_log access.log; {paths}\n{site}}}"
        )
        self.start("nginx", Path(NGINX), "-p", home, "-c", "nginx.conf", "-e", "stderr")
        self.wait_until(self._proxy_listens, needs="nginx")

    def _proxy_listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.proxy)) == 0

    def start_own(self, node):
        data = self._home(node) / "data"
        if node == "files":
            options = "--train", data / "train", "--test", data / "test"
        else:
            shutil.copytree(APP / "jobs_app", data.with_name("jobs_app"), dirs_exist_ok=True)
            options = "--app", "jobs_app.client:app"
        self.start_node(node, *options, "--heartbeat", 10, "--idle-seconds", 4, port=self.proxy)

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
        options = {"rounds": 1, "config": fleet.IN_ORDER, "timeout": 200} | options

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
