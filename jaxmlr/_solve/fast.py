"""The fast factorisations: of the normal equations, or of their dual. Each says whether it can be trusted."""

import jax.numpy as jnp
from jax import Array

from jaxmlr._backends.cholesky import inverse_cholesky
from jaxmlr._jax.batching import keep_or_redo
from jaxmlr._jax.linalg import eigh, max_lines, one_if_zero, squares, sum_lines
from jaxmlr._moments.scatter import Norms
from jaxmlr._moments.source import Source, WideSource
from jaxmlr._solve.factor import Columns, Factor
from jaxmlr._solve.options import Goal, Options
from jaxmlr._solve.rank import column_noise


def factor_gram(source: Source, ridge: Array, options: Options) -> Factor:
    """Cholesky's factor of XᴴX + ridge. Columns of zeros are left out."""
    moments, precision = source.moments, options.precision
    (gram, xy, _), norms = moments.scatter, moments.scatter.norms()
    sizes, least = moments.as_multiplied(norms), precision.least_eigenvalue(len(gram))
    if options.settings.goal is Goal.STANDARD_ERRORS and precision.refines:
        least = max(least, precision.working**0.375)  # they get no refinement, and should keep ten digits of sixteen
    alive = sizes.x > 0
    columns = _inverse_root(gram, ridge, alive, options)
    trusted = _is_above_noise(columns, jnp.maximum(column_noise(moments, norms, ridge, options), least**0.5 * sizes.x))
    trusted |= ~moments.valid_outputs(norms).any()  # no care can mend bad values
    if not precision.gram_suffices:
        trusted &= _squares_are_in_range(source, sizes)
    basis = Columns(jnp.diag(alive).astype(gram.dtype))
    return _factor(Columns(columns), columns.conj().T @ xy, ridge, trusted, basis, alive.sum(), alive, norms)


def factor_kernel(source: WideSource, ridge: Array, options: Options, spectral: bool) -> Factor:
    """F = Xᴴ (X Xᴴ + ridge)⁻¹, for d < n.

    With a ridge in it, F gives the coefficients but not the inverse. A `spectral` F has none, and serves them all.
    """
    moments, precision = source.moments, options.precision
    (x, y, _), norms = moments.scatter, source.norms(options.machine)
    kernel = x @ x.conj().T
    sizes = kernel.diagonal().real
    alive = sizes > 0
    if options.settings.fit_intercept:  # fill the one direction that centring emptied; no column of x sees it
        kernel += sizes.max() * jnp.outer(source.centring, source.centring)
        alive = source.centring > 0

    ridge = jnp.zeros_like(ridge) if spectral else ridge
    # Samples cannot be rescaled as columns can, so the condition of the kernel is not that of the problem.
    least = max(precision.least_eigenvalue(len(x)), 1 / precision.largest_condition)
    of_columns = jnp.maximum(
        column_noise(moments, norms, ridge, options), precision.root_noise * moments.as_multiplied(norms).x
    )
    noise = jnp.maximum(of_columns.max(), jnp.sqrt(least * kernel.diagonal().real))
    if spectral:
        values, vectors = eigh(_with_diagonal(kernel, ridge, alive))
        lengths, vectors = values**-0.5, jnp.where(alive[:, None], vectors, 0)
        root, mix, targets = vectors * lengths, vectors / values, vectors.conj().T @ y
        noise = jnp.maximum(noise, jnp.sqrt(least * values[0]))  # eigenvalues err in proportion to the largest
    else:
        lengths, root = None, _inverse_root(kernel, ridge, alive, options)
        mix, targets = root @ root.conj().T, y

    in_range = (sizes > jnp.finfo(sizes.dtype).tiny / least) | (x == 0).all(1)
    trusted = (_is_above_noise(root, noise) & in_range.all()) | ~moments.valid_outputs(norms).any()
    rank = jnp.where(sizes.max() > 0, alive.sum() - options.settings.fit_intercept, 0)
    identified = jnp.zeros(x.shape[1], bool)
    factor = _factor(Columns(mix, x), targets, ridge, trusted, Columns(root, x), rank, identified, norms)
    return factor._replace(lengths=lengths)


def _factor(
    columns: Columns,
    targets: Array,
    ridge: Array,
    trusted: Array,
    basis: Columns,
    rank: Array,
    identified: Array,
    norms: Norms,
) -> Factor:
    """A Factor that has dropped only what is exactly zero."""
    largest, zero = jnp.where(trusted, jnp.inf, -jnp.inf).astype(ridge.dtype), jnp.zeros_like(ridge)
    rank, is_smallest = rank.astype(jnp.int32), jnp.ones((), bool)
    return Factor(columns, targets, ridge, largest, None, basis, rank, identified, is_smallest, zero, norms)


def _inverse_root(matrix: Array, ridge: Array, alive: Array, options: Options) -> Array:
    """F with F Fᴴ = (matrix + ridge)⁻¹ among the indices that are alive."""
    return jnp.where(alive[:, None], inverse_cholesky(_with_diagonal(matrix, ridge, alive), options.machine), 0)


def _with_diagonal(matrix: Array, ridge: Array, alive: Array) -> Array:
    """matrix + ridge, with an ordinary pivot for each index that is not alive."""
    pivot = one_if_zero(max_lines(matrix.diagonal().real))
    return jnp.where(jnp.eye(len(matrix), dtype=bool), jnp.where(alive, matrix + ridge, pivot), matrix)


def _is_above_noise(inverse_root: Array, noise: Array) -> Array:
    """Whether the matrix exceeds diag(noise²). A trace bounds the largest eigenvalue, and costs no factorisation."""
    return sum_lines(sum_lines(squares(noise[:, None] * inverse_root))) < 1


def _squares_are_in_range(source: Source, sizes: Norms) -> Array:
    """Whether every square that vanished or is not finite came from such data, and not from its units."""
    limits, lengths = jnp.finfo(sizes.x.dtype), jnp.concatenate(sizes)
    shortest, longest = (limits.tiny / limits.eps) ** 0.5, limits.max**0.5
    fine = (lengths > shortest) & (lengths < longest)

    def explained_by_data() -> Array:
        plain = source.magnitudes()
        if plain is None:
            return jnp.ones((), bool)
        is_ordinary = (plain > shortest / limits.eps) & (plain < longest)
        return (fine | is_ordinary | (plain == 0) | ~jnp.isfinite(plain)).all() | ~jnp.isfinite(source.moments.weight)

    return keep_or_redo(fine.all(), fine.all(), explained_by_data)
