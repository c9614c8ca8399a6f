"""The kernel for QR: Householder's reflections take one panel of samples after another into a triangle.

With α on the diagonal of line R, and v the panel's column below it, let β² = α² + |v|². Then the reflection is

    R' = R + (vᵀ panel - (β - α) R) / β,        panel' = panel - v (R + R') / (α + β)

R changes by a small step, whose rounding is carried over to the next. So the error does not grow with d.
"""

import dataclasses

from jaxmlr._backends.cpu.code import Matrix, Value, Variable
from jaxmlr._backends.cpu.kernel import Share, clear
from jaxmlr._backends.cpu.panel import ACROSS, PanelKernel, Slab, Step, Tile, line_length

_SMALLEST_UNIT, _LARGEST_UNIT = 1e-300, 1e300  # both have reciprocals
_NEGLIGIBLE = 1e-100  # a part of a column that is far below its rounding, and whose square is still in range


@dataclasses.dataclass(frozen=True)
class TriangleKernel(PanelKernel):
    """Gives the first `pivots` lines of R, and then the length of what each later column has left.

    The columns are √w [u v], or if `centred` √w [1 u v].
    """

    centred: bool
    pivots: int

    @property
    def width(self) -> int:
        return self.processor.padded(self.centred + self.form.x.columns + self.form.y.columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self.pivots + 1, line_length(self.width)

    @property
    def scratch(self) -> int:
        return (self.form.depth + self.pivots + 1) * self.shape[1] + self.form.depth

    def _parts(self, scratch: Value) -> tuple[Matrix, Matrix, Matrix, Matrix]:
        """The panel; the roundings that R still owes; a line of scales; and a column, for roots or for v."""
        panel, depth = Matrix(scratch, 8 * self.shape[1]), self.form.depth
        scales = panel.corner(depth + self.pivots, 0)
        return panel, panel.corner(depth, 0), scales, Matrix(scales.address(1, 0), 8)

    def emit(self, share: Share, result: Value, scratch: Value) -> None:
        code, slab, (panel, owed, _, roots) = share.code, Slab.of(share, self.form), self._parts(scratch)
        clear(owed.start, self.pivots * self.shape[1], self.processor.lanes)
        for first in code.range(0, slab.length, self.form.depth):
            count = (slab.length - first).at_most(self.form.depth)
            slab.weigh(first, count, panel.corner(0, int(self.centred)), roots)
            if self.centred:
                for i in code.range(0, count):
                    panel.store(i, 0, (root := roots.load(i, 0, 1)).where(root.compare(">", 0), 0))
            self._absorb(result, scratch, count, slab.prefetcher(first, self.pivots))
        self._clear_lower(result)

    def join(self, result: Value, part: Value, scratch: Value) -> None:
        code, (lines, length), (panel, owed, _, _) = result.code, self.shape, self._parts(scratch)
        clear(owed.start, self.pivots * length, self.processor.lanes)
        for first in code.range(0, lines, self.form.depth):
            count = (code.index(lines) - first).at_most(self.form.depth)
            for i in code.range(0, count):
                panel.copy_line(i, Matrix(part, 8 * length).corner(first, 0), self.width, self.processor.lanes)
            self._absorb(result, scratch, count, lambda _: None)
        self._clear_lower(result)

    def _absorb(self, result: Value, scratch: Value, count: Value, prefetch: Step) -> None:
        code, lanes, (panel, _, scales, v) = result.code, self.processor.lanes, self._parts(scratch)
        triangle = Matrix(result, panel.stride)
        for k in code.range(0, self.width, lanes):  # in units of its largest entry, a column's squares are in range
            largest = Variable(code.full(lanes, _SMALLEST_UNIT))
            for matrix, lines in ((panel, count), (triangle, self.pivots + 1)):
                for i in code.range(0, lines):
                    size = matrix.load(i, k, lanes).math("fabs")
                    largest.value = size.where(size.compare(">", largest.value), largest.value)
            scales.store(0, k, code.full(lanes, 1) / largest.value.at_most(_LARGEST_UNIT))

        for j in code.range(0, self.pivots):
            scale = scales.load(0, j, 1)
            for i in code.range(0, count):
                prefetch(i)
                v.store(i, 0, panel.load(i, j, 1) * scale)
            self._reflect(triangle, scratch, count, j, scale)

        for k in code.range(self.pivots - self.pivots % lanes, self.width, lanes):
            scale = scales.load(0, k, lanes)
            rest = triangle.load(self.pivots, k, lanes) * scale
            squares = Variable(code.full(lanes, 0))
            for i in code.range(0, count):
                entry = panel.load(i, k, lanes) * scale
                squares.value = entry.math("fma", entry, squares.value)
            triangle.store(self.pivots, k, rest.math("fma", rest, squares.value).math("sqrt") / scale)

    def _reflect(self, triangle: Matrix, scratch: Value, count: Value, j: Value, scale: Value) -> None:
        """Clear column j of the panel, a strip at a time. The first strip holds that column, and so gives β."""
        code, lanes, (panel, owed, _, v) = j.code, self.processor.lanes, self._parts(scratch)
        start, one = j - j % lanes, code.full(1, 1)
        growth, over_beta, over_sum = (Variable(one) for _ in range(3))
        for strip in code.range(start, self.width, ACROSS * lanes):
            most = min(ACROSS, self.width // lanes)
            for vectors in code.cases(((code.index(self.width) - strip) // lanes).at_most(most), range(1, most + 1)):
                products = Tile(code, 1, vectors, lanes).product(v, panel.corner(0, strip), count)
                with code.when(strip.compare("==", start)):
                    alpha, squares = triangle.load(j, j, 1) * scale, products[0, 0].lane(j - start) * scale
                    beta = alpha.math("fma", alpha, squares).math("sqrt")
                    beta = code.full(1, 1 / _NEGLIGIBLE).where(beta.compare("<", _NEGLIGIBLE), beta)  # so nothing moves
                    over_beta.value, over_sum.value = one / beta, one / (alpha + beta)
                    growth.value = squares * over_sum.value

                multiples = {}
                for (_, k), product in products.items():
                    old = triangle.load(j, strip + k, lanes)
                    step = (-growth.value.spread(lanes)).math("fma", old, product)
                    step = step.math("fma", over_beta.value.spread(lanes), owed.load(j, strip + k, lanes))
                    triangle.store(j, strip + k, new := old + step)
                    owed.store(j, strip + k, step - (new - old))
                    multiples[k] = -(old + new) * over_sum.value.spread(lanes)
                for i in code.range(0, count):
                    entry = v.load(i, 0, 1).spread(lanes)
                    for k, multiple in multiples.items():
                        panel.store(i, strip + k, entry.math("fma", multiple, panel.load(i, strip + k, lanes)))

    def _clear_lower(self, result: Value) -> None:
        """Whole vectors have left rounding there."""
        code, triangle = result.code, Matrix(result, 8 * self.shape[1])
        for i in code.range(0, self.pivots + 1):
            for j in code.range(i - i % self.processor.lanes, i):
                triangle.store(i, j, code.full(1, 0))
