"""The reference backend: every op in plain float64 NumPy, written to be read rather than to be fast."""

from resrun.engine.reference import backward, forward, int8, layers, tensors
from resrun.engine.reference.interpreter import Interpreter, compute, interpret

# Importing a module registers its ops.
__all__ = ["Interpreter", "backward", "compute", "forward", "int8", "interpret", "layers", "tensors"]
