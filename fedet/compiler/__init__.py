"""From a model and a loss to a program: capture, rewrite, lower, and check against eager."""

from fedet.compiler.apply import apply_state
from fedet.compiler.inference import InferenceProgram, export_inference
from fedet.compiler.parity import check_parity
from fedet.compiler.pipeline import export

__all__ = ["InferenceProgram", "apply_state", "check_parity", "export", "export_inference"]
