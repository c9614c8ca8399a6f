"""The kernel for the normal equations: the upper triangle of ZᵀZ, where Z = √w [u v], in one pass."""

import dataclasses

from jaxmlr._backends import plan
from jaxmlr._backends.cpu.code import Matrix, Value
from jaxmlr._backends.cpu.kernel import Share, add_into, clear
from jaxmlr._backends.cpu.panel import ACROSS, PanelKernel, Slab, Tile, line_length, strips

_PANELS_IN_A_RUN = 64  # sums of sums of sums, so that none is long and rounding stays within a few ε


@dataclasses.dataclass(frozen=True)
class SumsKernel(PanelKernel):
    """Gives n lines of Σ w u [u v], and at the end a line of Σ w [u v] if `centred`, and one with Σ w v².

    Without `gram`, the lines start only at `first_column`, just before v.
    """

    centred: bool
    gram: bool = True

    @property
    def totals_line(self) -> int:
        return self.processor.padded(self.form.x.columns)

    @property
    def first_column(self) -> int:
        return 0 if self.gram else self._first_output_column

    @property
    def _first_output_column(self) -> int:
        """That of the vector in which v starts."""
        return self.form.x.columns // self.processor.lanes * self.processor.lanes

    @property
    def width(self) -> int:
        return self.processor.padded(self.form.x.columns + self.form.y.columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self.totals_line + 2, line_length(self.width - self.first_column)

    @property
    def scratch(self) -> int:
        """The panel, and the roots of its weights."""
        return self.form.depth * (line_length(self.width) + 1)

    @property
    def spare(self) -> int:
        """Copies of a strip and of a band of the panel, and the sums of a run."""
        return self.form.depth * self._copied_columns + self.shape[0] * self.shape[1]

    @property
    def _copied_columns(self) -> int:
        is_large = plan.outgrows_cache(self.form.x.columns, self.form.y.columns)
        return ACROSS * self.processor.lanes + plan.inputs_per_band(self.form.depth) if is_large else 0

    def emit(self, share: Share, result: Value, scratch: Value) -> None:
        slab, code, depth, (lines, length) = Slab.of(share, self.form), share.code, self.form.depth, self.shape
        panel = Matrix(scratch, 8 * line_length(self.width))
        roots = Matrix(panel.address(depth, 0), 8)
        later_run = scratch + 8 * (self.scratch + depth * self._copied_columns)
        for start in code.range(0, slab.length, _PANELS_IN_A_RUN * depth):
            is_later = start.compare(">", 0)
            run = Matrix(later_run.where(is_later, result), 8 * length).corner(0, -self.first_column)
            with code.when(is_later):
                clear(later_run, lines * length, self.processor.lanes)
            for first in code.range(start, (start + _PANELS_IN_A_RUN * depth).at_most(slab.length), depth):
                self.add_panel(slab, first, (slab.length - first).at_most(depth), panel, roots, run)
            with code.when(is_later):
                add_into(result, later_run, lines * length, self.processor.lanes)

    def add_panel(self, slab: Slab, first: Value, count: Value, panel: Matrix, roots: Matrix, sums: Matrix) -> None:
        slab.weigh(first, count, panel, roots)
        code, lanes = slab.code, self.processor.lanes
        self._add_products(slab, first, count, panel, sums)
        start = self.first_column if self.centred else self._first_output_column
        panel, sums = panel.corner(0, start), sums.corner(0, start)
        for j, vectors in strips(code, self.width - start, lanes):
            tile = Tile(code, 1, vectors, lanes)
            totals, squares = tile.filled(), tile.filled()
            for place, root, z in tile.factors(roots, panel.corner(0, j), count):
                totals[place].value = root.math("fma", z, totals[place].value)
                squares[place].value = z.math("fma", z, squares[place].value)
            for line, variables in enumerate((totals, squares), self.totals_line):
                for place, variable in variables.items():
                    sums.corner(line, j).add(*place, variable.value)

    def _add_products(self, slab: Slab, first: Value, count: Value, panel: Matrix, sums: Matrix) -> None:
        """A band of inputs meets each strip of columns in turn. Large ones are first copied, so as to lie in order."""
        code, n, depth = slab.code, self.form.x.columns, self.form.depth
        lanes, height = self.processor.lanes, self.processor.height
        width, across, band = self.width, ACROSS * lanes, plan.inputs_per_band(depth)
        is_copied = self._copied_columns > 0
        tiles = sum(len(range(0, min(n, j + across), height)) for j in range(self.first_column, width, across))
        next_block, strip_copy = slab.prefetcher(first, tiles), Matrix(panel.start + 8 * self.scratch, 8 * across)

        def inputs(top: Value, i: Value) -> Matrix:
            copy = Matrix(strip_copy.address(depth, (i - top) * depth), 8 * height)
            return copy if is_copied else panel.corner(0, i)

        def add_tile(left: Matrix, right: Matrix, of_tile: Matrix, tile: Tile) -> None:
            if is_copied:
                for place in tile.places():
                    of_tile.address(*place).prefetch()
            for place, total in tile.product(left, right, count, next_block).items():
                of_tile.add(*place, total)

        for top in code.range(0, n, band):
            bottom = (top + band).at_most(n)
            if is_copied:
                for i in code.range(top, bottom, height):
                    for k in code.range(0, count):
                        inputs(top, i).copy_line(k, panel.corner(0, i), height, lanes)
            for strip in code.range(top if self.gram else self.first_column, width, across):
                end, columns = (strip + across).at_most(width), strip_copy if is_copied else panel.corner(0, strip)
                if is_copied:
                    for k in code.range(0, count):
                        strip_copy.copy_line(k, panel.corner(0, strip), across, lanes)
                for i in code.range(top, end.at_most(bottom), height):
                    j = i.where(i.compare(">", strip), strip)  # nothing left of the diagonal
                    for vectors in code.cases((end - j) // lanes, range(1, min(ACROSS, width // lanes) + 1)):
                        tile = Tile(code, min(height, n), vectors, lanes)
                        add_tile(inputs(top, i), columns.corner(0, j - strip), sums.corner(i, j), tile)

    def finish(self, result: Value) -> None:
        """Fill in the lower triangle, a cache line of its columns at a time."""
        code, sums, n = result.code, Matrix(result, 8 * self.shape[1]), self.form.x.columns
        for left in code.range(0, n if self.gram else 0, 8):
            for i in code.range(left + 1, n):
                for j in code.range(left, i.at_most(left + 8)):
                    sums.store(i, j, sums.load(j, i, 1))
