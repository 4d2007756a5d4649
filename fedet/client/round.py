"""A client's round: from a `Request` to a `Reply`, on named tensors."""

import dataclasses
import logging
import os
import time
import warnings
import weakref
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedet._version import __version__
from fedet.algorithms import is_custom
from fedet.algorithms.base import Algorithm, check_algorithm
from fedet.aliases import Stage, Tensors
from fedet.checks import whole
from fedet.client import programs
from fedet.client.algorithm import ClientHalf
from fedet.client.node import Node
from fedet.client.state import ClientState, Store
from fedet.client.work import Work
from fedet.data.batch import source_for
from fedet.data.names import Names
from fedet.data.parts import examples_at
from fedet.data.seeding import derive_seed
from fedet.data.source import Source, arrange
from fedet.device import Device, Limits
from fedet.device.readiness import cap_threads, require_ready
from fedet.errors import (
    ConfigError,
    DataError,
    DeclinedError,
    FedetError,
    FedetWarning,
    ProgramError,
)
from fedet.runtime.cache import LoadedProgram, ProgramLike
from fedet.runtime.metrics import Metric, check_metrics
from fedet.runtime.state import checked_state
from fedet.wire import run_config
from fedet.wire.config import RoundConfig, resembled, unread
from fedet.wire.npy import frozen
from fedet.wire.protocol import EVAL_LOSS, Details, Reply, Request, Terms, WantsError
from fedet.wire.schema import Schema, schema_of
from fedet.wire.tensors import listing

_log = logging.getLogger("flwr")
_models = weakref.WeakKeyDictionary[Request, dict[Schema, Tensors]]()
_NO_DATA = {
    "train": "This client has no examples to train on. Give it some with train=.",
    "evaluate": "This client has no examples to score. Give it some with test=.",
}


class LocalClient:
    """One client's program, data and state. `ExecuTorchClient` documents the arguments.

    Attributes:
        device: The one that the client itself names.
        latest: The state after its last training.
        last_details: What it said of itself in its last reply.
        has_own_code: Whether code of the user's may read any key of the config.
    """

    def __init__(
        self,
        node: Node,
        program: ProgramLike | None,
        train: Any,
        test: Any,
        *,
        personal: str | Iterable[str],
        metrics: Mapping[str, Metric] | None,
        algorithm: Algorithm | None,
        client_id: int | str | None,
        device: Device | None,
        store: Store | None,
        method: str | None,
        threads: int | None,
    ) -> None:
        self.device, self._store, self._id, self._threads = device, store, client_id, threads
        self._algorithm = None if algorithm is None else check_algorithm(algorithm)
        self._has_own_program = program is not None
        device = node.choose(device)
        found = programs.find(program, node, device)
        threads = self._allowed_threads(device.limits if device else None)
        self.program = LoadedProgram.of(found, method=method, threads=threads)
        self.schema = schema_of(self.program, personal)
        self._metrics = check_metrics(metrics, has_accuracy=self.program.manifest.accuracy)
        self._unreadable: dict[Stage, DataError] = {}
        self.data = {
            "train": self._source(train, "train", node),
            "evaluate": self._source(test, "evaluate", node),
        }
        self.latest: Tensors = {}
        self.last_details: Details | None = None
        self.has_own_code = algorithm is not None and is_custom(algorithm)

    def named(self, request: Request) -> Request:
        """`request` with its arrays under the program's names, if it is for this program."""
        if request.terms.program not in (None, self.program.digest):
            raise ProgramError(
                f"The server trains the program with digest {request.terms.program!s:.12}, but "
                f"this client has {self.program.digest:.12}. Give both the same .pte file.",
                code="other-program",
            )
        if not request.by_position:
            return request
        arrays = self.schema.named(list(request.arrays.values()))
        return dataclasses.replace(request, arrays=arrays, by_position=False)

    def answer(self, request: Request, node: Node) -> Reply:
        """Train or evaluate. The reply's arrays must not be written to."""
        started, stage, terms = time.monotonic(), request.stage, request.terms
        sent = self._model_in(request)
        if stage == "train" and not terms.version:
            request = self._with_run_config(request, node)
        limits, settings = self.admit(stage, terms, node), request.settings
        client_id, half = node.id if self._id is None else self._id, None
        if self._algorithm or terms.algorithm:
            half = ClientHalf(self._algorithm, request, node, self.state(node), client_id)
        names, spare = self._names(terms, node, stage), None
        if limits is not None:
            spare = max(int(limits.max_memory) - self.program.source.working_memory, 0)
        # A request's personal entries are only where a client starts from.
        own, threads = self.personal(node), self._allowed_threads(limits)
        with self.program.use(own, checked=sent, threads=threads) as trainer:
            node.gate.has_used_data = True
            work = Work(
                trainer=trainer,
                data=self._examples(stage, names),
                train_data=lambda: self._examples("train", names),
                start={name: sent[name] for name in self.schema.weights},
                personal=sorted(self.schema.personal & self.schema.trainable),
                settings=settings,
                limits=limits,
                metrics=self._metrics,
                asked=terms.metrics or {},
                seed=derive_seed(settings.seed, self._moment(settings, sent), client_id),
                spare_bytes=spare,
                budget=node.gate.budget if node.gate.required.record_dp else None,
                clock=node.clock,
            )
            reply = (self._train if stage == "train" else self._evaluate)(request, node, work, half)
        self.last_details = reply.details
        if node.device is not None:
            self._log(node.device, request, reply, time.monotonic() - started)
            self._keep_passing_model(request, sent, node, half.name if half else "")
        return reply

    def admit(self, stage: Stage, terms: Terms, node: Node) -> Limits | None:
        """The device's limits, if it agrees to do this work now."""
        device = node.choose(self.device)
        if lost := schema_of(self.program, terms.personal).personal - self.schema.personal:
            raise ConfigError(
                f"The server takes {listing(sorted(lost))} to be personal, but the client does not "
                "keep them. Give both the same personal= patterns.",
                code="personal",
            )
        node.gate.admit(stage, device, None if self._has_own_program else self.program.digest)
        if device is None:
            return None
        device.programs.admit(self.program.source)
        require_ready(limits := device.limits)
        return limits

    def keep_model(self, request: Request, node: Node, algorithm: str) -> None:
        """Have the device serve the request's model, with this client's own tensors."""
        if (device := node.choose(self.device)) is None:
            return
        sent = self._model_in(request)
        state = self.state(node, checked=False)
        own = state.of_algorithm(algorithm or type(self._algorithm).__name__, "")
        model = sent | self.personal(node, checked=False) | own.get("personal", {})
        with self.program.use(model):
            pass  # The trainer refuses a value that no application could load.
        names = self._run_names(request.terms) | getattr(self.data["train"], "names", Names())
        device.keep_model(self.program, model, names, request.terms.release)

    def details(self, terms: Terms, node: Node, **others: Any) -> Details:
        """What this client says of itself."""
        others.setdefault("algorithm", terms.algorithm.name if terms.algorithm else "")
        return Details(
            version=__version__,
            program=self.program.digest,
            personal=sorted(self.schema.personal) or None,
            device=node.choose(self.device) is not None,
            **others,
        )

    def state(self, node: Node, *, checked: bool = True) -> ClientState:
        """Under record-level DP, `checked` state holds only what was trained under it."""
        store, device = self._store, node.choose(self.device)
        if store is None:
            store = node.store if device is None else device.state
        under_dp = checked and node.gate.required.record_dp is not None
        return ClientState(store, self.program.digest, under_dp=under_dp)

    def personal(self, node: Node, *, checked: bool = True) -> Tensors:
        stored = self.state(node, checked=checked).personal() if self.schema.personal else {}
        return {name: array for name, array in stored.items() if name in self.schema.personal}

    def _model_in(self, request: Request) -> Tensors:
        """The state that a request sets. It is checked once for all the clients that share it."""
        known = _models.setdefault(request, {})
        if self.schema not in known:
            state = self.schema.to_state(self.schema.ordered(request.arrays))
            known[self.schema] = checked_state(state, self.program.manifest, partial=True)
        return known[self.schema]

    def _train(self, request: Request, node: Node, work: Work, half: ClientHalf | None) -> Reply:
        if half is None:
            work.fit(work.examples(work.data) if work.budget else work.data, {}, reported=True)
        uploads = half.train(work) if half else {}
        trained = frozen(work.trainer.weights)
        if personal := self.schema.personal:
            self.state(node).keep_personal({n: a for n, a in trained.items() if n in personal})
        self.latest, (count, metrics) = trained, work.summary()
        details = self._worked(
            request,
            node,
            half.sums if half else {},
            steps=sum(fit.steps for fit in work.fits),
            skipped=sum(fit.skipped for fit in work.fits),
            stopped_early=bool(work.stop_reason),
            stop_reason=work.stop_reason,
            weight=half and half.weight,
        )
        arrays = self.schema.mirror(request.arrays, trained) | uploads
        return Reply(arrays=arrays, count=count, metrics=metrics, details=details)

    def _evaluate(self, request: Request, node: Node, work: Work, half: ClientHalf | None) -> Reply:
        score = half.evaluate(work) if half else work.evaluate(work.data, None)
        metrics = {name: float(v) for name, v in {EVAL_LOSS: score.loss, **score.metrics}.items()}
        undefined = [f"{name}: {why}" for name, why in work.undefined.items()]
        count = int(score.num_tokens or score.num_examples)
        weight = score.weight if score.weight and score.weight != count else None
        details = self._worked(
            request, node, score.sums, undefined=undefined or None, weight=weight
        )
        return Reply(count=count, metrics=metrics, details=details)

    def _worked(self, request: Request, node: Node, sums: Any, **figures: Any) -> Details:
        """The details of a reply. Only fedet's server adds up sums, and refuses unread keys."""
        is_ours, others = request.terms.version, request.settings.others
        if is_ours and others and not (self.has_own_code or node.has_mods):
            figures["unread"] = list(others)
        details = self.details(request.terms, node, **figures)
        if is_ours and sums:
            details.sums = sums
        return details

    def _with_run_config(self, request: Request, node: Node) -> Request:
        """Under another server than fedet's, the client must see to it that each key has effect."""
        config = run_config.beneath(request.config, node.run_config, self.program.manifest)
        request = dataclasses.replace(request, config=config)
        for key in () if self.has_own_code or node.has_mods else request.settings.others:
            if resembled(key):
                raise unread([key])
            text = f"Nothing on this client reads the config key {key!r:.80}."
            warnings.warn(text, FedetWarning, stacklevel=2)
        return request

    def _names(self, terms: Terms, node: Node, stage: Stage) -> Names:
        """How to read tables. What only the tables know, fedet's server puts to a vote."""
        names = self._run_names(terms)
        for source in (s for s in (self.data["train"], self.data[stage]) if s and s.names):
            # Under DP a table's classes stay on the device, since they may come from its rows.
            public = source.names
            if node.gate.has_dp and public.classes:
                public = dataclasses.replace(public, classes=())
                if terms.version and not names.classes:
                    raise DeclinedError(
                        "Export the program on a table with its classes.", code="classes"
                    )
            try:
                own = public.arranged(names)
            except DataError as error:
                raise DataError(str(error), code="columns") from error
            if own and (names | own) != names and node.is_own_app and terms.version:
                raise WantsError("columns", columns=own.to_json())
            names = names | own if own else names
        return names

    def _run_names(self, terms: Terms) -> Names:
        names = self.program.manifest.names
        return names if terms.columns is None else names | Names.from_json(terms.columns)

    def _examples(self, stage: Stage, names: Names) -> Source:
        if not self.data[stage]:
            raise self._unreadable.get(stage) or DataError(_NO_DATA[stage], code="no-data")
        return arrange(self.data[stage], names)

    def _source(self, data: Any, stage: Stage, node: Node) -> Source | None:
        """Under `client_app` bad data fails only the work that needs it, and not a delivery."""
        manifest = self.program.manifest
        try:
            if isinstance(data, str | os.PathLike):
                data = examples_at(data, manifest.target_name)
            return None if data is None else source_for(data, manifest.inputs)
        except DataError as error:
            if not node.is_own_app:
                raise
            self._unreadable[stage] = error.with_traceback(None)
            return None

    def _allowed_threads(self, limits: Limits | None) -> int | None:
        """The client's threads, within the device's limit. The pool is also shrunk to that."""
        if limits is not None:
            cap_threads(limits)
        if self._threads is None or limits is None or limits.threads is None:
            return self._threads
        return min(whole("threads", self._threads, 1), limits.threads)

    def _moment(self, settings: RoundConfig, sent: Tensors) -> int:
        """A stock legacy server does not say which round it is, but its weights differ."""
        if settings.server_round is not None:
            return settings.server_round
        return zlib.crc32(np.ascontiguousarray(sent[self.schema.shared[0]]).data)

    def _log(self, device: Device, request: Request, reply: Reply, seconds: float) -> None:
        assert reply.details is not None
        device.programs.touch(self.program.digest)
        if reason := reply.details.stop_reason:
            _log.info("Training stopped after %d steps: %s.", reply.details.steps, reason)
        device.rounds.add(
            request.stage,
            outcome="stopped" if reason else "done",
            reason=reason or None,
            program=self.program.digest,
            server_round=request.settings.server_round,
            examples=reply.count,
            loss=next(iter(reply.metrics.values()), None),
            steps=reply.details.steps,
            seconds=seconds,
        )

    def _keep_passing_model(
        self, request: Request, sent: Tensors, node: Node, algorithm: str
    ) -> None:
        """Only fedet's two apps pass on a run's result. Otherwise, keep each model once trained."""
        if node.is_own_app and request.terms.version:
            return
        is_first = request.stage == "train" and request.settings.server_round == 1
        if is_first or all(np.array_equal(a, self.program.initial[n]) for n, a in sent.items()):
            return
        try:
            self.keep_model(request, node, algorithm)
        except FedetError as error:
            _log.warning("The device goes on serving its earlier model. %s", error)
