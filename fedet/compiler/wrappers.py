"""Models that another tool has wrapped or converted: how to run them, or why export cannot."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_MODE_ARGUMENTS = ("train", "training", "use_input_stats")


def _is_from(part: Any, *packages: str) -> bool:
    return any(kind.__module__.startswith(packages) for kind in type(part).__mro__)


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    """The model inside a wrapper that only changes where or how it runs."""
    wrappers = ("torch.nn.parallel.", "torch._dynamo.")
    is_wrapper = str(getattr(type(module).forward, "__module__", "")).startswith(wrappers)
    if is_wrapper or type(module).__name__ == "OptimizedModule":
        return next(module.children(), None)
    return None


def unwrapped(model: nn.Module) -> nn.Module:
    inner = _wrapped_by(model)
    return model if inner is None else unwrapped(inner)


def bypass(parts: Iterable[Any]) -> None:
    """Make the wrappers among ``parts`` call their models plainly. The caller restores them."""
    for part in parts:
        if isinstance(part, nn.Module) and (inner := _wrapped_by(part)) is not None:
            vars(part)["forward"] = inner.__call__
        if type(part).__name__ == "FusedMovingAvgObsFakeQuantize":  # Its observer is off.
            vars(part)["forward"] = super(type(part), part).forward
        if isinstance(part, torch.fx.GraphModule) and not _has_eval_mode(part):
            del vars(part)["train"], vars(part)["eval"]


def _has_eval_mode(module: nn.Module) -> bool:
    """``torch.export`` replaces ``train`` and ``eval`` by functions that raise."""
    return not {"train", "eval"} <= vars(module).keys()


def opacus_problems(parts: Iterable[Any]) -> list[str]:
    """``parts`` are all that the model holds, since Opacus's hooks may outlast its wrapper."""
    if not any(_is_from(part, "opacus.grad_sample.", "opacus.distributed") for part in parts):
        return []
    return [
        "The model is wrapped for Opacus, whose clipping and noise cannot be part of a program, so "
        "it would train with no privacy. Export model.to_standard_module() with per_example=True, "
        "and train it with record_dp=fedet.RecordDP(...)."
    ]


def conversion_problems(model: nn.Module, path: str = "") -> Iterator[str]:
    """What a conversion has taken from the model, for the outermost modules that it concerns."""
    where = f"{path or 'The model'} ({type(model).__name__})"
    if isinstance(model, torch.jit.ScriptModule):
        yield (
            f"{where} holds TorchScript, which hides its layers from export. Export the module "
            "that was scripted or traced, with these weights in it by load_state_dict."
        )
    elif _is_converted(model):
        yield (
            f"{where} was converted by torch.ao to integer kernels, which have no backward pass "
            "and which ExecuTorch lacks. Export the model from before the conversion."
        )
    elif _is_from(model, "torch.ao.quantization.fake_quantize") and model.observer_enabled:
        yield (
            f"{where} has a live observer, which reads values in Python and resizes its buffers. "
            "Calibrate the model on some batches, then apply torch.ao.quantization."
            "disable_observer to it. torchao's quantisation-aware training needs no observers."
        )
    elif fixed := _fixed_in_training(model):
        yield (
            f"{where} was captured by torch.export in training mode, so its {fixed} cannot switch "
            "to eval mode. Export the original module, or capture it after eval()."
        )
    else:
        for name, child in model.named_children():
            yield from conversion_problems(child, f"{path}.{name}".lstrip("."))


def _is_converted(module: nn.Module) -> bool:
    harmless = _is_from(module, "torch.ao.nn.quantized.reference") or "FloatFunctional" in (
        type(module).__name__
    )
    return _is_from(module, "torch.ao.nn.quantized.") and not harmless


def _fixed_in_training(module: nn.Module) -> str | None:
    """An operator of an exported graph that would train during evaluation too."""
    graph = (
        getattr(module, "graph", None) if _is_from(module, "torch.fx.", "torch.export.") else None
    )
    for node in graph.nodes if isinstance(graph, torch.fx.Graph) else ():
        is_aten = node.op == "call_function" and hasattr(node.target, "overloadpacket")
        found = is_aten and node.normalized_arguments(module, normalize_to_only_use_kwargs=True)
        given = found.kwargs if found else {}
        rate = given.get("p", given.get("dropout", given.get("dropout_p")))
        is_on = any(given.get(name) for name in _MODE_ARGUMENTS) or given.get("dropout_p")
        if is_on and (rate or given.get("running_mean") is not None):
            return str(node.target.overloadpacket)
    return None
