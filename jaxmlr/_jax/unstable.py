"""Every name that JAX does not promise to keep. When a release moves one, this is the file to mend."""

from jax.core import ShapedArray, Tracer, eval_context
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.experimental.layout import Layout as MemoryLayout
from jax.experimental.layout import with_layout_constraint
from jax.extend.backend import get_backend
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType

__all__ = [
    "ManualAxisType",
    "MemoryLayout",
    "Primitive",
    "ShapedArray",
    "SymbolicZero",
    "Tracer",
    "ad",
    "batching",
    "custom_vmap",
    "eval_context",
    "get_backend",
    "get_opaque_trace_state",
    "mlir",
    "with_layout_constraint",
    "zero_from_primal",
]
