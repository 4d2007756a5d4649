"""One way of training a model, in a process of its own: `python -m benchmarks.peers NAME`.

It answers one JSON request a line, so that the driver can interleave peers that cannot share an
environment, and outlive those that crash.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import memory
from benchmarks.models import MODELS, OTHERS

LR, BATCHES = 1e-4, 16


def builder(name):
    if name in MODELS | OTHERS:
        return (MODELS | OTHERS)[name]
    from benchmarks.workloads import WORKLOADS  # ONNX Runtime's environment lacks torchvision.

    return WORKLOADS[name]


def call(model, x):
    return model(**x) if isinstance(x, dict) else model(x)


def rows(data, index):
    x, y = data
    part = {key: value[index] for key, value in x.items()} if isinstance(x, dict) else x[index]
    return part, y[index]


class Eager:
    """Also the interface: `prepare` once, `load` for each thread count, then `train`."""

    def __init__(self, name, size, cache, momentum):
        torch.manual_seed(0)
        self.model, self.loss, make = builder(name)()
        self.momentum = momentum
        self.size, self.data, self.file = size, make(size * BATCHES), cache / f"{name}-{size}"
        self.example = rows(self.data, torch.arange(size))
        self.trainable = {n: p for n, p in self.model.named_parameters() if p.requires_grad}

    def prepare(self):
        self.forward = lambda x, y: self.loss(call(self.model, x), y)

    def load(self, threads):
        torch.set_num_threads(threads)
        self.optimizer = torch.optim.SGD(self.trainable.values(), LR, self.momentum)

    def gradients(self):
        found = torch.autograd.grad(self.forward(*self.example), list(self.trainable.values()))
        return {name: g.to_dense() for name, g in zip(self.trainable, found, strict=True)}

    def batches(self, steps):
        orders = (torch.randperm(self.size * BATCHES).split(self.size) for _ in itertools.count())
        return (
            rows(self.data, i)
            for i in itertools.islice(itertools.chain.from_iterable(orders), steps)
        )

    def train(self, steps):
        for x, y in self.batches(steps):
            self.optimizer.zero_grad()
            loss = self.forward(x, y)
            loss.backward()
            self.optimizer.step()
            loss.item()

    def evaluate(self, passes):
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with torch.no_grad():
            for start in [*range(0, self.size * BATCHES, self.size)] * passes:
                x, y = rows(self.data, slice(start, start + self.size))
                output = call(self.model, x)
                self.loss(output, y).item()
                if self.loss is torch.nn.functional.cross_entropy or hasattr(output, "logits"):
                    (getattr(output, "logits", output).argmax(1) == y).sum().item()
        for module, mode in modes.items():
            module.training = mode


class Compiled(Eager):
    def prepare(self):
        super().prepare()
        torch.compiler.reset()
        self.forward = torch.compile(self.forward, dynamic=False)
        self.gradients()


class Fedet(Eager):
    """The lean runtime, as on a device."""

    def prepare(self):
        os.environ["FEDET_RUNTIME"] = "lean"
        import fedet

        self.program = fedet.export(self.model, self.loss, self.example)
        self.program.save(self.file.with_suffix(".pte"))

    def load(self, threads):
        import fedet

        self.trainer = None
        self.trainer = fedet.Trainer(self.program, threads=threads)

    def warm(self):
        from fedet.data.source import leaves

        arrays = leaves(self.example[0], "x") | {"y": self.example[1]}
        self.trainer._session.forward_backward([a.numpy() for a in arrays.values()], [])

    def gradients(self):
        self.trainer.forward_backward(*self.example)
        return self.trainer.named_gradients()

    def train(self, steps):
        options = {"lr": LR, "momentum": self.momentum, "cache_bytes": 0}  # Whole steps only.
        self.trainer.fit(self.data, epochs=steps, max_steps=steps, **options)

    def evaluate(self, passes):
        for _ in range(passes):
            self.trainer.evaluate(self.data)


class FedetTorch(Fedet):
    """The program that `Fedet` has just saved, on `TrainingModule` and the native SGD."""

    def prepare(self):
        os.environ["FEDET_RUNTIME"] = "torch"
        import fedet

        self.program = fedet.load(self.file.with_suffix(".pte"))
        fedet.Trainer(self.program)  # What it imports is no part of a model's memory.


class FedetPacked(Fedet):
    """With frozen weights packed, however large they are."""

    def prepare(self):
        os.environ["FEDET_RUNTIME"] = "lean"
        import fedet

        self.program = fedet.export(self.model, self.loss, self.example, pack=True)


class _WithLoss(torch.nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, x, y):
        return self.loss(call(self.model, x), y)


class Stock(Eager):
    """ExecuTorch's own recipe."""

    suffix = ".stock"

    def partitioners(self):
        return []

    def prepare(self):
        # First, because XNNPACK is slower if the training extension is what loads it.
        from executorch.extension.pybindings import portable_lib

        self.native, path = portable_lib, self.file.with_suffix(self.suffix)
        if not path.exists():
            from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
            from torch.export.experimental import _export_forward_backward

            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
                exported = torch.export.export(_WithLoss(self.model, self.loss), self.example)
                joint = _export_forward_backward(exported)
            config = EdgeCompileConfig(_check_ir_validity=False)
            edge = to_edge_transform_and_lower(
                joint, partitioner=self.partitioners(), compile_config=config
            )
            path.write_bytes(edge.to_executorch().buffer)
        self.buffer = path.read_bytes()
        import executorch.extension.training

        self.training = executorch.extension.training

    def load(self, threads):
        self.module = self.optimizer = None
        self.native._unsafe_reset_threadpool(threads)
        self.module = self.training._load_for_executorch_for_training_from_buffer(self.buffer)

    def run(self, x, y):
        self.module.forward_backward("forward", (*(x.values() if isinstance(x, dict) else [x]), y))
        return self.module.named_gradients()

    def warm(self):
        self.run(*self.example)
        self.module.named_grads = None  # Copies, and no part of the runtime's own memory.

    def gradients(self):
        return {name.removeprefix("model."): g for name, g in self.run(*self.example).items()}

    def train(self, steps):
        for batch in self.batches(steps):
            gradients = self.run(*batch)
            parameters = self.module.named_parameters()
            self.optimizer = self.optimizer or self.training.get_sgd_optimizer(
                parameters, LR, self.momentum
            )
            self.optimizer.step(gradients)


class StockXnnpack(Stock):
    suffix = ".xnnpack"

    def partitioners(self):
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

        return [XnnpackPartitioner(force_non_static_weights_for_f32_linear=True)]


class OnnxRuntime(Eager):
    """Its SGD has no momentum, so only `--momentum 0` is a fair comparison."""

    def prepare(self):
        import onnx
        from onnxruntime.training import artifacts

        x = self.example[0]
        self.file.mkdir(exist_ok=True)
        args, path = ((), x) if isinstance(x, dict) else ((x,), {}), self.file / "forward.onnx"
        # From opset 17 LayerNorm is one operator, whose gradient ONNX Runtime fails to build.
        torch.onnx.export(
            self.model, args[0], path, kwargs=args[1], dynamo=False, opset_version=14,
            training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False,
        )  # fmt: skip
        graph = onnx.load(path)
        artifacts.generate_artifacts(
            graph,
            requires_grad=list(self.trainable),
            frozen_params=[t.name for t in graph.graph.initializer if t.name not in self.trainable],
            loss=artifacts.LossType.CrossEntropyLoss,
            optimizer=artifacts.OptimType.SGD,
            artifact_directory=self.file,
        )

    def load(self, threads):
        import onnxruntime
        from onnxruntime.training import api

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.state = api.CheckpointState.load_checkpoint(str(self.file / "checkpoint"))
        self.module = api.Module(
            str(self.file / "training_model.onnx"), self.state, session_options=options
        )
        self.optimizer = api.Optimizer(str(self.file / "optimizer_model.onnx"), self.module)
        self.optimizer.set_learning_rate(LR)

    def run(self, x, y):
        self.module.lazy_reset_grad()
        self.module(*(t.numpy() for t in (*(x.values() if isinstance(x, dict) else [x]), y)))

    def gradients(self):
        self.run(*self.example)
        return {name: self.state.parameters[name].grad for name in self.trainable}

    def train(self, steps):
        for batch in self.batches(steps):
            self.run(*batch)
            self.optimizer.step()


PEERS = {
    "eager": Eager,
    "fedet": Fedet,
    "fedet+torch": FedetTorch,
    "fedet+pack": FedetPacked,
    "compile": Compiled,
    "stock": Stock,
    "stock+xnnpack": StockXnnpack,
    "onnxruntime": OnnxRuntime,
}


class Worker:
    def __init__(self, kind):
        self.kind, self.clock = kind, time.process_time
        # Its lazy imports are no part of a model's memory.
        torch.optim.SGD([torch.zeros(1)]).step()

    def prepare(self, name, size, cache, momentum):
        self.peer, start = None, time.perf_counter()
        torch.set_num_threads(1)
        self.peer = self.kind(name, size, Path(cache), momentum)
        self.expected = torch.autograd.grad(
            self.peer.loss(call(self.peer.model, self.peer.example[0]), self.peer.example[1]),
            list(self.peer.trainable.values()),
        )
        self.peer.prepare()
        flops = self.peer.program.manifest.flops if self.kind is Fedet else None
        return {"seconds": time.perf_counter() - start, "flops": flops}

    def check(self):
        """Load on one thread, compare the gradients with eager's, and measure memory."""
        peer, heap = self.peer, memory.heap()
        peer.load(1)
        getattr(peer, "warm", lambda: None)()
        working = memory.heap() - heap if hasattr(peer, "warm") else None
        found = peer.gradients()
        expected = [gradient.to_dense() for gradient in self.expected]
        pairs = zip(peer.trainable, expected, strict=True)
        gap = sum(np.square(np.asarray(found[name]) - g.numpy()).sum() for name, g in pairs)
        error = float(gap / sum(g.square().sum().item() for g in expected)) ** 0.5
        del found, expected
        peer.trainer = peer.module = None  # They hold copies of the gradients.
        peak = memory.watch_peak()
        peer.load(1)
        self.is_quick = self.time("train", 1) < 5
        return {"error": error, "peak": peak(), "working": working}

    def load(self, threads):
        self.peer.load(threads)
        self.clock = time.process_time if threads == 1 else time.perf_counter
        if self.is_quick:  # Otherwise a first step's own costs are lost in it anyway.
            self.peer.train(1)

    def time(self, action, count):
        start = self.clock()
        getattr(self.peer, action)(count)
        return (self.clock() - start) / count


def serve(kind):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print must not reach the driver.
    worker = Worker(kind)
    for line in sys.stdin:
        method, *args = json.loads(line)
        try:
            print(json.dumps({"result": getattr(worker, method)(*args)}), file=replies)
        except Exception as error:
            print(json.dumps({"error": repr(error)[:300]}), file=replies)


if __name__ == "__main__":
    serve(PEERS[sys.argv[1]])
