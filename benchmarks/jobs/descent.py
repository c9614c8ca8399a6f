"""`fit_descent` against the best that an Optax loop on the raw data can do."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmlr
from benchmarks import reference
from benchmarks.case import Contender, Job
from benchmarks.compare import tolerance
from benchmarks.data import Data, Spec, widened
from benchmarks.jobs.fits import plain_fit
from benchmarks.jobs.ours import fitting
from benchmarks.libraries import Jax

_MAX_STEPS = 1500


def descent(spec: Spec) -> Job:
    contender = fitting(jaxmlr.fit_descent, spec)._replace(note=lambda fit: f"{fit.steps} steps")
    return Job(reference.coef, [contender, _heavy_ball(spec), plain_fit(spec)])


def _heavy_ball(spec: Spec) -> Contender:
    """Momentum with Polyak's optimal settings, stopped the moment it is accurate.

    The spectrum and the true answer are given to it free, so the ratio is a lower bound.
    """

    def tuned(data: Data) -> tuple[Any, ...]:
        wide = widened(data)
        low, high = np.sqrt(2 * np.linalg.eigvalsh(wide.x.T @ wide.x)[[0, -1]] * (0.99, 1.01))
        known = (4 / (high + low) ** 2, ((high - low) / (high + low)) ** 2, reference.coef(spec, wide))
        return data.x, data.y, *(np.asarray(value, spec.dtype) for value in known)

    def run(x: Any, y: Any, rate: Any, momentum: Any, truth: Any) -> tuple[Any, ...]:
        import optax

        optimizer = optax.sgd(rate, momentum)
        gradient = jax.grad(lambda coef: jnp.sum((jnp.matmul(x, coef.T, precision="highest") - y) ** 2))

        def unfinished(carry: tuple[Any, ...]) -> Any:
            coef, _, steps = carry
            return (steps < _MAX_STEPS) & (
                jnp.linalg.norm(coef - truth) > 0.99 * tolerance(spec) * jnp.linalg.norm(truth)
            )

        def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            coef, state, steps = carry
            updates, state = optimizer.update(gradient(coef), state)
            return coef + updates, state, steps + 1

        start = jnp.zeros_like(truth)
        return jax.lax.while_loop(unfinished, step, (start, optimizer.init(start), 0))

    def note(result: tuple[Any, ...]) -> str:
        steps = int(result[2])
        return f"stopped on becoming accurate, {steps} steps" if steps < _MAX_STEPS else f"not there in {steps} steps"

    return Contender(
        "Optax momentum", Jax(), jax.jit(run), lambda result: result[0], needs="optax", arguments=tuned, note=note
    )
