"""What every route to the cross products takes and gives.

A route is a function `(Samples, Machine) -> Sums` that works under `vmap`. With u = x - x_origin and
v = y - y_origin, it must return the sums below

* as if computed in the machine's widest type, from data moved by at most about one rounding of u and v
  to the input's precision, with every sum taken from the *same* moved data;
* ignoring samples of weight zero, whatever they hold;
* with exact zeros for a column of u that is all zero;
* with a NaN or infinity in a column of v reaching `yy` there and no other output, and one in u
  reaching the diagonal of `xx`;
* in scratch memory that does not grow with the number of samples.
"""

from typing import NamedTuple

from jax import Array

from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.blocks import Index, take_block


class Samples(NamedTuple):
    """The samples of one problem, as the caller stores them.

    Attributes:
        x: (d, n), in any numeric dtype.
        y: (d, m), likewise.
        weights: (d,), in any real dtype, or None for all ones.
        x_origin: (n,) a point among the samples, in the widest type; None when nothing is centred.
        y_origin: (m,) likewise; None exactly when `x_origin` is.
    """

    x: Numbers
    y: Numbers
    weights: Numbers | None = None
    x_origin: Array | None = None
    y_origin: Array | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """d, n and m."""
        return self.x.shape[0], self.x.shape[1], self.y.shape[1]

    def outputs(self, start: Index, count: int) -> "Samples":
        """The same samples with only these outputs."""
        y, y_origin = take_block(self.y, start, count, axis=1), take_block(self.y_origin, start, count)
        return self._replace(y=y, y_origin=y_origin)


class Sums(NamedTuple):
    """Weighted sums over the samples.

    Attributes:
        x: (n,) Σ w u, or None when there is no origin.
        y: (m,) Σ w v, likewise.
        xx: (n, n) Σ w ū uᵀ, both triangles.
        xy: (n, m) Σ w ū vᵀ.
        yy: (m,) Σ w |v|².
    """

    x: Array | None
    y: Array | None
    xx: Array
    xy: Array
    yy: Array


WithOutputs = tuple[Array | None, Array, Array]  # y, xy and yy of the Sums


class Slopes(NamedTuple):
    """Weighted sums over the residuals r = (v - A u - b) · scale of a model, whose lines are Aᵀ, b and the scales.

    A route to them is given `lengths` (n + 1,), which bound every partial sum, and a flag that asks for exact
    products. Heads are whole multiples of a step that the lengths set, so those of any samples add up exactly.

    Attributes:
        heads: (m, n + 1) most of Σ w r [ū 1].
        tails: (m, n + 1) the rest.
        errors: (m,) Σ w |r|².
    """

    heads: Array
    tails: Array
    errors: Array


# R and Qᴴ √W v from the QR of √W u, or of √W [1 u] if there is an origin; and (m,) the lengths of what v has left.
Triangle = tuple[Array, Array, Array]
