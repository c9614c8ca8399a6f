"""The tail of Student's distribution, for any number of degrees of freedom, with or without float64."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import betainc, erfc, gammaln

from jaxmlr._jax.linalg import zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.programs import own_numerics
from jaxmlr._jax.seal import sealed


@jax.custom_jvp
def two_sided_p(t: Array, dof: Array) -> Array:
    """P(|T| > |t|). It is NaN where t is, and `dof` has no derivative."""
    return _tail(t, dof)


@two_sided_p.defjvp
@own_numerics()
def _two_sided_p_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (t, dof), (dt, _) = primals, tangents
    bounded, some_dof = zero_if_bad(t), lax.stop_gradient(jnp.where(dof > 0, dof, 1))
    density = _peak(some_dof) * jnp.exp(-(some_dof + 1) / 2 * jnp.log1p(bounded**2 / some_dof))
    return two_sided_p(t, dof), -2 * jnp.sign(bounded) * density * dt


def _is_nearly_normal(dof: Array) -> Array:
    """The exact formulas lose about dof roundings, and the expansions err by about dof⁻³ or less."""
    return dof > jnp.finfo(dof.dtype).eps ** -0.25


@sealed("Student's distribution is differentiated through its density")
def _tail(machine: Machine, t: Array, dof: Array) -> Array:
    square, dof = t.astype(machine.widest) ** 2, dof.astype(machine.widest)
    # Hill's transformation to a normal deviate (Algorithm 395, Communications of the ACM, 1970).
    a = dof - 0.5
    b, y = 48 * a * a, jnp.minimum(a * jnp.log1p(square / dof), 2000)  # where the tail has long underflowed
    deviate = (((((-0.4 * y - 3.3) * y - 24) * y - 85.5) / (0.8 * y * y + 100 + b) + y + 3) / b + 1) * jnp.sqrt(y)

    # One NaN, or one large dof, would keep the continued fraction running for every entry.
    is_exact = ~_is_nearly_normal(dof) & (dof > 0)
    exact = betainc(jnp.where(is_exact, dof / 2, 1), 0.5, jnp.where(is_exact & (square >= 0), dof / (dof + square), 0))
    return jnp.where(jnp.isnan(t), t, jnp.where(is_exact, exact, erfc(deviate / 2**0.5)).astype(t.dtype))


@sealed("the density's height is a constant")
def _peak(machine: Machine, dof: Array) -> Array:
    half = dof.astype(machine.widest) / 2
    exact = gammaln(half + 0.5) - gammaln(half) - jnp.log(half) / 2
    expansion = -1 / (8 * half) + 1 / (192 * half**3)
    return (jnp.exp(jnp.where(_is_nearly_normal(2 * half), expansion, exact)) / (2 * jnp.pi) ** 0.5).astype(dof.dtype)
