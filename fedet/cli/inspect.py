"""``fedet inspect``."""

import math

from rich.filesize import decimal

import fedet
from fedet.cli.common import DataPath, Method, ProgramPath, print_table


def inspect(path: ProgramPath, data: DataPath = None, method: Method = None) -> None:
    """Show a program's tensors and inputs, and what it costs to send and to run."""
    program = fedet.load(path, data=data)
    print(f"{path}: {decimal(program.size)}\nSHA-256 {program.digest}")
    for manifest in map(program.manifest_of, [method] if method else program.methods):
        inputs, state = [], []
        for spec in manifest.inputs:
            shape = ["rows", *spec.shape[1:]] if spec.batched else spec.shape
            if spec.lengths:
                shape = ["rows", "|".join(map(str, spec.lengths)), *spec.shape[2:]]
            values = "" if spec.limit is None else f"0 to {spec.limit - 1}"
            inputs.append((spec.name, " x ".join(map(str, shape)) or "scalar", spec.dtype, values))
        for tensor in manifest.state:
            role = "unused" if tensor.name in manifest.unused else "trainable"
            size = " x ".join(map(str, tensor.shape)) or "scalar"
            state.append((tensor.name, size, tensor.dtype, role if tensor.trainable else "buffer"))
        floats = sum(math.prod(t.shape) for t in manifest.state if t.dtype.startswith("float"))
        facts = {
            "Method": manifest.method,
            "Rows a step": f"{manifest.min_rows} to {manifest.batch_size}",
            "Frozen tensors": str(sum(entry.source is None for entry in manifest.state_dict)),
            "Bytes per round": f"{4 * floats:,} each way, for each client",
            "Memory needed": f"{decimal(program.working_memory)}, beside the file itself",
            "Work delegated": f"{manifest.delegated_flops / max(manifest.flops, 1):.1%} of "
            f"{manifest.flops / 1e6:,.1f} MFLOP a step, to XNNPACK",
            "Made with": ", ".join(" ".join(pair) for pair in manifest.versions.items()),
        }
        if base := manifest.base:
            facts["Base"] = f"{decimal(base.size)} of frozen weights, SHA-256 {base.digest[:12]}"
        if manifest.rounding:
            facts["Rounding"] = f"With int8 weights {manifest.rounding}"
        if manifest.per_example:
            most = manifest.clip_rows
            facts["Record-level DP"] = f"{f'up to {most} rows' if most else 'one row'} at a time"
        if manifest.is_stock:
            del facts["Frozen tensors"]
            facts |= {"Work delegated": "unknown", "Made with": "ExecuTorch's own recipe"}
        print_table((), facts.items())
        print_table(("Input", "Shape", "Type", "Values"), inputs)
        print_table(("Tensor", "Shape", "Type", "Role"), state)
