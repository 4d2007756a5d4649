"""One sample of an operator, in eager PyTorch and as an ExecuTorch method."""

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from fedet.compiler.backend.container import Container
from fedet.compiler.backend.method import Argument, emit_method
from fedet.compiler.capture.trace import trace_all
from fedet.compiler.ops.precision import widened
from fedet.compiler.task import Task
from fedet.runtime import bindings


class _Seed(torch.autograd.Function):
    """Stands for a loss whose gradients for the outputs are ``seeds``."""

    @staticmethod
    def forward(ctx, anchor, seeds, *outputs):
        ctx.seeds = seeds
        return anchor.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None, *ctx.seeds


def _seed(output):
    """Another number for each element, of a kind that every dtype holds."""
    return ((torch.arange(output.numel()) * 5 % 13 - 5.5) / 4).view(output.shape).to(output.dtype)


class Case(nn.Module):
    """``function(*args, **kwargs)``, whose tensors are the state of a model.

    The state is never in half precision, since export would then run the whole model in float32.
    """

    def __init__(self, function, args, kwargs=None):
        super().__init__()
        self.function = function
        leaves, self.structure = tree_flatten((tuple(args), kwargs or {}))
        self.leaves = tuple(leaves)
        self.places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        self.operands = tuple(leaves[i].detach().contiguous().clone() for i in self.places)
        self.trains = [leaves[i].requires_grad for i in self.places]
        self.anchor = nn.Parameter(torch.zeros(()))  # So that there is always a gradient.
        for i, (tensor, trains) in enumerate(zip(self.operands, self.trains, strict=True)):
            setattr(self, f"t{i}", (nn.Parameter if trains else nn.Buffer)(widened(tensor).clone()))

    def call(self, operands):
        leaves = list(self.leaves)
        for place, operand in zip(self.places, operands, strict=True):
            leaves[place] = operand
        args, kwargs = tree_unflatten(leaves, self.structure)
        return tree_leaves(self.function(*args, **kwargs))

    def forward(self, _):
        return self.call([getattr(self, f"t{i}").to(t.dtype) for i, t in enumerate(self.operands)])

    def loss(self, outputs, _=None):
        seeds = [getattr(self, f"seed{i}") for i in range(len(outputs))]
        return _Seed.apply(self.anchor, seeds, *outputs)

    def eager(self, operands):
        """The outputs, then the gradients."""
        pairs = zip(operands, self.trains, strict=True)
        operands = [tensor.clone().requires_grad_(trains) for tensor, trains in pairs]
        outputs = self.call(operands)
        loss = _Seed.apply(self.anchor, [*map(_seed, outputs)], *outputs)
        wanted = [self.anchor, *(tensor for tensor in operands if tensor.requires_grad)]
        gradients = torch.autograd.grad(loss, wanted, materialize_grads=True)
        return [tensor.detach() for tensor in (*outputs, *gradients[1:])]

    def compile(self, *, optimize=True):
        """A function like `eager`. It is the training method alone, which is quick to build."""
        names = [f"t{i}" for i in range(len(self.operands))]
        trained = [name for name, trains in zip(names, self.trains, strict=True) if trains]
        seeds = [widened(_seed(output)) for output in self.call([t.clone() for t in self.operands])]
        for i, seed in enumerate(seeds):  # As constants, they would be folded by PyTorch itself.
            self.register_buffer(f"seed{i}", seed)
            names.append(f"seed{i}")
        task = Task(self, self.loss, (torch.zeros(1), None))
        buffers = [name for name in names if name not in trained]
        (trace,) = trace_all(task, [1], buffers, training=True)
        results = [*trace.outputs.values(), *(trace.gradients[name] for name in trained)]
        arguments = [
            Argument(f"state {name}", tuple(tensor.shape), widened(tensor).dtype)
            for name, tensor in zip(names, (*self.operands, *seeds), strict=True)
        ]
        container = Container()
        emit_method(container, "run", arguments, {}, [(trace.graph, results)], delegate=optimize)
        file, loaded = container.to_bytes(), []

        def run(operands):
            module = loaded.pop() if loaded else bindings.load(file, None)
            inputs = [widened(t).reshape(-1).view(t.shape) for t in (*operands, *seeds)]
            results = module.run_method("run", inputs)
            loaded.append(module)  # One that failed cannot run again.
            dtypes = [t.dtype for t, trains in zip(operands, self.trains, strict=True) if trains]
            outputs = len(results) - len(dtypes)
            return [*results[:outputs], *map(torch.Tensor.to, results[outputs:], dtypes)]

        return run
