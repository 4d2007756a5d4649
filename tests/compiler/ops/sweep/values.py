"""The values that a compiled operator is run on."""

import torch

KINDS = "negative", "zero", "tied", "constant", "halves", "wide", "large", "huge", "small", "tiny"
_SCALES = {"wide": 30, "large": 1e4, "huge": 1e30, "small": 1e-5, "tiny": 1e-30}


def draw(kind, like, generator):
    """A tensor of ``kind``, with the shape and dtype of ``like``."""
    normal = torch.randn(like.shape, generator=generator, dtype=torch.float64)
    if kind in ("zero", "constant"):
        return torch.full(like.shape, 0 if kind == "zero" else 3).to(like.dtype)
    if like.dtype == torch.bool:
        return normal > 0
    if kind == "tied":
        return normal.round().clamp(-1, 1).long().to(like.dtype)
    if like.is_floating_point():
        if kind in ("negative", "halves"):
            return (-3 * normal.abs() if kind == "negative" else (normal * 4).round() / 2).to(like)
        limits = torch.finfo(like.dtype)
        scale = min(max(_SCALES[kind], 16 * limits.tiny), limits.max / 16)
        return (normal * scale).to(like.dtype)
    top = torch.iinfo(like.dtype).max
    if kind in ("large", "huge"):  # Past what float32 and float64 hold exactly.
        top = min(top, 2**26) if kind == "large" else top
        signs = normal.sign().long()
        return (signs * (top - (normal.abs() * 9).long())).to(like.dtype)
    whole = -1 - (3 * normal.abs()).long() if kind == "negative" else (normal * 30).long()
    return whole.to(like.dtype)


def variations(operands, dtype, generator):
    """Named sets of operands: the first one changed, all of ``dtype``, and the indices alone."""
    own = [i for i, tensor in enumerate(operands) if tensor.dtype == dtype]
    indices = [i for i, t in enumerate(operands) if t.dtype == torch.int64 != dtype]

    def changed(kind, places):
        return [draw(kind, t, generator) if i in places else t for i, t in enumerate(operands)]

    for kind in KINDS:
        if own:
            yield kind, changed(kind, own[:1])
        if len(own) > 1:
            yield f"all {kind}", changed(kind, own)
            yield f"later {kind}", changed(kind, own[1:])
        if indices and kind in ("zero", "tied"):
            yield f"{kind} indices", changed(kind, indices)
