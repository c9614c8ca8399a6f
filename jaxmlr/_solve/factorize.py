"""The choice of factorisation: Cholesky's where that can be trusted, and otherwise the careful one."""

import jax.numpy as jnp

from jaxmlr._jax.batching import keep_or_redo
from jaxmlr._jax.linalg import eigh, one_if_zero, zero_if_bad
from jaxmlr._moments.scatter import Gram
from jaxmlr._moments.source import Source, WideSource
from jaxmlr._solve.careful import factor_carefully
from jaxmlr._solve.factor import Columns, Factor, FactoredSource
from jaxmlr._solve.fast import factor_gram, factor_kernel
from jaxmlr._solve.options import Effort, Options
from jaxmlr._solve.refine import always_corrects


def factorize(source: Source, options: Options) -> Factor:
    """Factor the normal equations for the least of the ridges, and as far as possible for the others."""
    if isinstance(source, FactoredSource):
        return source.factor
    ridge, is_wide = options.ridges.min(), isinstance(source, WideSource)
    uses_inverse = options.settings.uses_inverse or always_corrects(source, options)
    spectral = len(options.ridges) > 1 or (is_wide and options.has_ridge and uses_inverse)

    def careful() -> Factor:
        moments = source.moments if options.precision.gram_suffices else source.remeasured_by_qr()
        factor = factor_carefully(moments, ridge, options)
        if not is_wide:
            return factor
        return _as_mix_of_samples(_for_larger_ridges(factor, options) if spectral else factor)

    def or_careful(fast: Factor) -> Factor:
        return fast if options.effort is Effort.FAST else keep_or_redo(fast.serves(ridge), fast, careful)

    if options.effort is Effort.CAREFUL:
        factor = careful()
    elif isinstance(source, WideSource):
        factor = or_careful(factor_kernel(source, ridge, options, spectral))
    elif isinstance(source.moments.scatter, Gram):
        factor = or_careful(factor_gram(source, ridge, options))
    else:
        factor = careful()
    return _for_larger_ridges(factor, options) if spectral and not is_wide else factor


def _for_larger_ridges(factor: Factor, options: Options) -> Factor:
    """Rotate F until its columns are orthogonal, after which a larger ridge only rescales them.

    Unlike an eigendecomposition of G, this is accurate whatever the units of the inputs, but only until the
    added ridge has made the problem better conditioned by the factor that the arithmetic can span.
    """
    columns = factor.columns.mix
    unit = one_if_zero(zero_if_bad(jnp.abs(columns).max()))
    values, rotation = eigh((columns / unit).conj().T @ (columns / unit))
    values = jnp.maximum(values, 0)  # they err by ε times the largest, which the span allows for
    span = options.precision.largest_condition / 4  # the factor itself may have used up part of that
    reach = jnp.where(values[factor.rank - 1] * span >= values[0], jnp.inf, span / values[0] / unit / unit)
    return factor._replace(
        columns=Columns(columns @ rotation),
        targets=rotation.conj().T @ factor.targets,
        lengths=unit * jnp.sqrt(values),
        largest_ridge=jnp.minimum(factor.largest_ridge, factor.ridge + reach),
    )


def _as_mix_of_samples(factor: Factor) -> Factor:
    """The same factor in the form that `factor_kernel` gives, so that either can stand for the other."""
    identity = jnp.eye(factor.columns.mix.shape[1], dtype=factor.columns.mix.dtype)
    columns, basis = (Columns(identity, part.mix.conj().T) for part in (factor.columns, factor.basis))
    return factor._replace(columns=columns, basis=basis)
