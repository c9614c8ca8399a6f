"""Standard errors, t-values and p-values."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc, gammaln
from jax.typing import ArrayLike

from jaxmlr._arrays import accept_problem, checked, drop_outputs, require_real
from jaxmlr._machine import Machine
from jaxmlr._results import Fit
from jaxmlr._seal import own_numerics, sealed
from jaxmlr._sharding import Layout, layout_of
from jaxmlr._solve.entry import least_squares
from jaxmlr._solve.types import Problem, Solution, Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Inference(Fit):
    """A Fit with its classical uncertainty. What the data do not determine is NaN.

    Attributes:
        stderr: (..., m, n) the standard error of each coefficient.
        intercept_stderr: (..., m) that of the intercept; NaN if none was fitted.
        t_values: (..., m, n) coef / stderr.
        p_values: (..., m, n) two-sided, from Student's t.
        residual_std: (..., m) the estimated deviation of the noise, for a row of weight one.
        dof: (..., m) the rows of positive weight, less the rank and the intercept.
    """

    stderr: Array
    intercept_stderr: Array
    t_values: Array
    p_values: Array
    residual_std: Array
    dof: Array


def infer(x: ArrayLike, y: ArrayLike, *, fit_intercept: bool = False, weights: ArrayLike | None = None) -> Inference:
    """`fit`, with standard errors and tests for each output.

    The noise is taken to be independent, with variance σ_k² / w_ik, as in ordinary and weighted least
    squares. The arguments are those of `fit`.
    """
    problem = accept_problem(x, y, weights)
    return _infer(problem, bool(fit_intercept), layout_of(problem))


@jax.jit(static_argnums=(1, 2))
@own_numerics()
def _infer(problem: Problem, fit_intercept: bool, layout: Layout | None) -> Inference:
    require_real("infer", x=problem.x, y=problem.y)
    problem, one_output = checked(problem)
    return inference_of(least_squares(problem, fit_intercept, layout, spread=True), one_output)


def inference_of(solution: Solution, one_output: bool) -> Inference:
    assert solution.spread is not None and solution.residual_norms is not None
    deviations, identified, dof = solution.spread
    valid = solution.status != Status.INVALID_INPUT
    dof = jnp.where(valid, dof, jnp.nan)
    # NaN is put in last, so that an unknown entry cannot spoil the gradient of a known one.
    known = dof > 0
    noisy = known & (solution.residual_norms > 0)
    some_std = jnp.where(noisy, solution.residual_norms, 1) / jnp.sqrt(jnp.where(known, dof, 1))
    residual_std = jnp.where(noisy, some_std, 0)
    identified &= known[..., None]
    stderr = jnp.where(identified, residual_std[..., None] * deviations, jnp.nan)

    coef = jnp.where(valid[..., None], solution.coef, 0)
    t = coef / (some_std[..., None] * deviations[..., :-1])
    t = jnp.where(noisy[..., None], t, jax.lax.stop_gradient(coef) * jnp.inf)
    p = _two_sided_p(t, jnp.where(known, dof, 1)[..., None])
    fields = {
        "stderr": stderr[..., :-1],
        "intercept_stderr": stderr[..., -1],
        "t_values": jnp.where(identified[..., :-1], t, jnp.nan),
        "p_values": jnp.where(identified[..., :-1], p, jnp.nan),
        "residual_std": jnp.where(known, residual_std, jnp.nan),
        "dof": dof,
    }
    axis = dof.ndim - 1
    return Inference._of(solution, one_output, **{k: drop_outputs(v, axis, one_output) for k, v in fields.items()})


@jax.custom_jvp
def _two_sided_p(t: Array, dof: Array) -> Array:
    return _student(t, dof)[0]


@_two_sided_p.defjvp
@own_numerics()
def _two_sided_p_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (t, dof), (dt, _) = primals, tangents
    peak = _student(jnp.zeros_like(dof), jax.lax.stop_gradient(dof))[1]
    bounded = jnp.where(jnp.isfinite(t), t, 0)
    density = peak * jnp.exp(-(dof + 1) / 2 * jnp.log1p(bounded**2 / dof))
    return _two_sided_p(t, dof), -2 * jnp.sign(bounded) * density * dt


@sealed("Student's distribution is differentiated through its density")
def _student(machine: Machine, t: Array, dof: Array) -> tuple[Array, Array]:
    """P(|T| > |t|), and the density at zero. Both need float64 once there are many degrees of freedom."""
    square, half = t.astype(machine.widest) ** 2, dof.astype(machine.widest) / 2
    # One NaN would keep the continued fraction running to its limit for every entry.
    tail = betainc(half, 0.5, jnp.where(jnp.isnan(square), 0, 2 * half / (2 * half + square)))
    peak = jnp.exp(gammaln(half + 0.5) - gammaln(half)) / jnp.sqrt(2 * half * jnp.pi)
    return jnp.where(jnp.isnan(t), t, tail.astype(t.dtype)), peak.astype(t.dtype)
