"""The Ray engine's workers: Flower's own ClientApp actors, on this machine or on a cluster.

Flower's scheduler would hand a dead actor the next client, and pickle the app anew for each
message, so `Pool` drives the actors instead.
"""

import contextlib
import functools
import logging
import os
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

# The one home of the names that Flower's engine and Ray do not make public.
from flwr.simulation.ray_transport.ray_actor import ClientAppActor
from ray._private import ray_constants

from fedet.errors import ConfigError
from fedet.server.flower.drivers import quiet_flower
from fedet.simulation.clients import Clients
from fedet.simulation.jobs import Job, Outcome, run_job
from fedet.simulation.workers.last_model import LastModel
from fedet.simulation.workers.pool import STARTUP_SECONDS, Worker, WorkerError
from fedet.simulation.workers.shared_data import SharedData
from fedet.simulation.workers.worker import ENVIRONMENT, load_app

_apps: list[Clients] = []  # In an actor's process, the one app that it serves.
_model = LastModel()  # And the model that it was last sent.


@contextlib.contextmanager
def ray_workers(
    shared: SharedData, count: int | None, limit: int, timeout: float
) -> Iterator[list[Worker]]:
    """`count` workers, or one for each CPU of the cluster, and never more than `limit`."""
    variables = ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if runtime := os.environ.get("FEDET_RUNTIME"):
        variables["FEDET_RUNTIME"] = runtime
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            if address := os.environ.get("RAY_ADDRESS"):
                stack.enter_context(_connected(address))
            else:
                variables["HOME"] = str(Path.home())
                stack.enter_context(_private_cluster(count))
        cpus = int(ray.cluster_resources().get("CPU", 0))
        if not (count or cpus):
            raise ConfigError(
                "The Ray cluster has no CPUs. Add a node, or pass workers= if it scales on demand."
            )
        # Each machine gets one copy of the shared data, which its actors read in place.
        install = functools.partial(_install, ray.put(shared))
        actors = ClientAppActor.options(num_cpus=1, runtime_env={"env_vars": variables})  # type: ignore[attr-defined]
        create = functools.partial(actors.remote, on_actor_init_fn=install)
        yield [_Actor(create, timeout) for _ in range(min(count or cpus, limit))]


@contextlib.contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    try:
        try:
            ray.init(address, logging_level=logging.ERROR, **options)
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"Ray cannot start or connect at {address!r}: {error} Check RAY_ADDRESS, or unset "
                "it to run on this machine."
            ) from error
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _private_cluster(cpus: int | None) -> Iterator[None]:
    """Ray on this machine, which listens on loopback only and calls nobody."""
    with tempfile.TemporaryDirectory(prefix="fedet-ray-") as home, contextlib.ExitStack() as stack:
        # Unless its home has this file, Ray probes cloud metadata addresses, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        variables = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray would keep used messages in its object store for a second, up to 100 of them.
            "RAY_free_objects_period_milliseconds": "0",
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        }
        # Ray read that last variable when it was imported.
        stack.callback(
            setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER
        )
        ray_constants.ENABLE_RAY_CLUSTER = False
        with _environment(variables):
            stack.enter_context(_connected("local", num_cpus=cpus, include_dashboard=False))
        yield


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` for the processes that the block starts, and then undo every change."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


class _Actor:
    def __init__(self, create: Any, timeout: float) -> None:
        self._create, self._timeout = create, timeout
        self._handle: Any = None
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerError("The simulation has ended.")
            if self._handle is not None:
                return
            handle = self._handle = self._create()
            self._model = LastModel()
        try:
            self._get(handle.__ray_ready__.remote(), STARTUP_SECONDS)
        except WorkerError as error:
            raise WorkerError(f"A worker cannot load the clients. {error}") from error

    def run(self, jobs: Sequence[Job]) -> Iterator[list[Outcome]]:
        for job in jobs:
            self.start()
            if (handle := self._handle) is None:
                raise WorkerError("The simulation has ended.")
            call = handle.__ray_call__.remote(_run_job, self._model.left_out_of([job]))
            yield [self._get(call, self._timeout)]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._stop()

    def _get(self, call: Any, timeout: float) -> Any:
        try:
            return ray.get(call, timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            reason = f"No reply came in {timeout:g} s, so the worker was stopped."
        except ray.exceptions.RayError as error:
            reason = f"The Ray actor was lost: {str(error).strip().splitlines()[-1]}"
        self._stop()
        raise WorkerError(reason)

    def _stop(self) -> None:
        with self._lock:
            handle, self._handle = self._handle, None
        if handle is not None:
            ray.kill(handle)


def _install(shared: Any) -> None:
    _apps.append(load_app(ray.get(shared)))


def _run_job(_actor: object, jobs: Sequence[Job]) -> Outcome:
    with quiet_flower():
        return run_job(_apps[0], *_model.put_into(jobs))
