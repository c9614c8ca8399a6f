"""Every name that JAX does not promise to keep. When a release moves one, this is the file to mend."""

import jax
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
    "QUICK_TO_COMPILE",
    "ManualAxisType",
    "MemoryLayout",
    "Primitive",
    "ShapedArray",
    "SymbolicZero",
    "Tracer",
    "ad",
    "batching",
    "custom_vmap",
    "devices_of",
    "eval_context",
    "get_backend",
    "get_opaque_trace_state",
    "is_for_export",
    "mlir",
    "with_layout_constraint",
    "zero_from_primal",
]

# For programs whose time goes into products. Before jax 0.11, XLA's older emitters also compile twice as fast.
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 1}
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False


def is_for_export(context: mlir.LoweringRuleContext) -> bool:
    return context.module_context.lowering_parameters.for_export


def devices_of(context: mlir.LoweringRuleContext) -> int:
    """Those among which the compiler splits this operation. Within `shard_map` the caller has done that."""
    return getattr(context.module_context.axis_context, "num_devices", 1)
