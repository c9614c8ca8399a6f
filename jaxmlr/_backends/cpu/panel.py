"""What the kernels share: widening a block of samples into a panel in cache, and multiplying it in register tiles."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxmlr._backends.cpu.code import FLOAT64, Code, Index, Matrix, Value, Variable
from jaxmlr._backends.cpu.kernel import Kernel, Share
from jaxmlr._backends.cpu.layout import Stored
from jaxmlr._backends.cpu.processor import Processor

ACROSS = 3  # the vectors in a line of a tile
CACHE_LINE = 64

Step = Callable[[Value], None]  # more work for each step of a tile's loop


class Form(NamedTuple):
    """All that a kernel is compiled for. `depth` is the number of samples in a panel, and `working` its type."""

    x: Stored
    y: Stored
    weights: Stored | None
    depth: int
    processor: Processor
    working: np.dtype = FLOAT64

    def matrix(self, start: Value, length: int) -> Matrix:
        """Lines of this length, in the working type."""
        return Matrix(start, length * self.working.itemsize, self.working, working=self.working)


@dataclasses.dataclass(frozen=True)
class PanelKernel(Kernel):
    """A pass over the samples."""

    form: Form

    @property
    def processor(self) -> Processor:
        return self.form.processor


def line_length(count: int, dtype: np.dtype = FLOAT64) -> int:
    """Room for `count` numbers in an odd number of cache lines, so that a column does not evict itself."""
    in_a_line = CACHE_LINE // dtype.itemsize
    return in_a_line * (-(-count // in_a_line) | 1)


class Slab(NamedTuple):
    """A Share whose operands begin with x, y, the weights and the `origin` (1, n + m): `length` samples."""

    code: Code
    form: Form
    x: Matrix
    y: Matrix
    weights: Matrix | None
    origin: Matrix
    length: Value

    @classmethod
    def of(cls, share: Share, form: Form) -> "Slab":
        x, y, *weights = (
            Matrix(
                start + share.first * stride, stride, stored.dtype, step if stored.is_strided else None, form.working
            )
            for (start, stride, step), stored in zip(share.operands, form[:3], strict=False)
            if stored is not None
        )
        origin = Matrix(share.operands[3].start, 0, working=form.working)
        return cls(share.code, form, x, y, weights[0] if weights else None, origin, share.stop - share.first)

    def weight(self, sample: Value) -> Value:
        return self.code.full(1, 1, self.form.working) if self.weights is None else self.weights.load(sample, 0, 1)

    def widen(self, first: Value, count: Index, panel: Matrix, y_column: int, factors: Matrix, weigh: bool) -> None:
        """Fill the panel with [u v]: zero where the (count, 1) `factors` are not positive; times them if `weigh`."""
        code, lanes, n = self.code, self.form.processor.lanes, self.form.x.columns
        for source, stored, origin, target in (
            (self.x, self.form.x, self.origin, panel),
            (self.y, self.form.y, self.origin.corner(0, n), panel.corner(0, y_column)),
        ):
            if stored.is_strided:
                places = ((i, *part) for part in code.vectors(stored.columns, lanes) for i in code.range(0, count))
            else:
                places = ((i, *part) for i in code.range(0, count) for part in code.vectors(stored.columns, lanes))
            for i, j, width in places:
                values = source.load(first + i, j, width) - origin.load(0, j, width)
                if self.weights is not None:
                    factor = factors.load(i, 0, 1).spread(width)
                    values = (values * factor if weigh else values).where(factor.compare(">", 0), 0)
                target.store(i, j, values)

    def weigh(self, first: Value, count: Index, panel: Matrix, roots: Matrix) -> None:
        """Fill the panel with √w [u v], and `roots` with √w."""
        is_mask = self.form.weights is None or self.form.weights.dtype == bool
        for i in self.code.range(0, count):
            weight = self.weight(first + i)
            roots.store(i, 0, weight if is_mask else weight.math("sqrt"))
        self.widen(first, count, panel, self.form.x.columns, roots, weigh=True)

    def prefetcher(self, first: Value, steps: int) -> Step:
        """To call about `steps` times for each sample of a block, so that the next one arrives in the meantime."""
        sources = [(self.x, self.form.x), (self.y, self.form.y)]
        cursors = [
            (Variable(source.address(first + self.form.depth, 0)), -(-stored.columns * stored.dtype.itemsize // steps))
            for source, stored in sources
            if not stored.is_strided
        ]

        def prefetch(_: Value) -> None:
            for cursor, advance in cursors:
                for offset in range(0, min(advance, 4 * CACHE_LINE), CACHE_LINE):
                    (cursor.value + offset).prefetch()
                cursor.value += advance

        return prefetch


def strips(code: Code, stop: int, lanes: int) -> Iterator[tuple[Value, int]]:
    """The first column and the number of vectors of each strip of tiles. `stop` is a whole number of vectors."""
    for column in code.range(0, stop, ACROSS * lanes):
        vectors = ((code.index(stop) - column) // lanes).at_most(ACROSS)
        counts = {min(ACROSS, (stop - at) // lanes) for at in range(0, stop, ACROSS * lanes)}
        yield from ((column, count) for count in code.cases(vectors, sorted(counts)))


class Tile(NamedTuple):
    """Sums of products that stay in registers: `height` lines of `vectors` vectors."""

    code: Code
    height: int
    vectors: int
    lanes: int
    working: np.dtype = FLOAT64

    def places(self) -> list[tuple[int, int]]:
        """The line and the first column of each vector."""
        return [(h, v * self.lanes) for h in range(self.height) for v in range(self.vectors)]

    def filled(self, initial: Callable[[int], Value] | None = None) -> dict[tuple[int, int], Variable]:
        """A variable for each place: zero, or `initial(line)`."""
        lines = [
            self.code.full(self.lanes, 0, self.working) if initial is None else initial(h) for h in range(self.height)
        ]
        return {place: Variable(lines[place[0]]) for place in self.places()}

    def factors(
        self, left: Matrix, right: Matrix, length: Index, each_step: Step = lambda _: None
    ) -> Iterator[tuple[tuple[int, int], Value, Value]]:
        """For leftᵀ · right: each place in the tile, and the two vectors whose product belongs there."""
        for k in self.code.range(0, length):
            each_step(k)
            rights = [right.load(k, v * self.lanes, self.lanes) for v in range(self.vectors)]
            for h in range(self.height):
                factor = left.load(k, h, 1).spread(self.lanes)
                yield from (((h, v * self.lanes), factor, other) for v, other in enumerate(rights))

    def product(
        self, left: Matrix, right: Matrix, length: Index, each_step: Step = lambda _: None
    ) -> dict[tuple[int, int], Value]:
        """leftᵀ · right over their first `length` lines."""
        sums = self.filled()
        for place, a, b in self.factors(left, right, length, each_step):
            sums[place].value = a.math("fma", b, sums[place].value)
        return {place: total.value for place, total in sums.items()}
