"""The kernel for the normal equations: the upper triangle of ZᵀZ, where Z = √w [u v], in one pass."""

from jaxmlr._backends import plan
from jaxmlr._backends.cpu.code import Matrix, Value
from jaxmlr._backends.cpu.kernel import Share, add_into, clear
from jaxmlr._backends.cpu.panel import ACROSS, CACHE_LINE, PanelKernel, Slab, Tile, line_length, strips

_PANELS_IN_A_RUN = 64  # sums of sums of sums, so that none is long and rounding stays within a few ε


class SumsKernel(PanelKernel):
    """Gives n lines of Σ w u [u v], and at the end a line of Σ w [u v] and one of Σ w [u v]²."""

    @property
    def shape(self) -> tuple[int, int]:
        n, m = self.form.x.columns, self.form.y.columns
        return self.processor.padded(n) + 2, line_length(n + m)

    @property
    def scratch(self) -> int:
        """The panel, the roots of its weights, and the sums of a run."""
        return (self.form.depth + self.shape[0]) * self.shape[1] + self.form.depth

    def emit(self, share: Share, result: Value, scratch: Value) -> None:
        slab = Slab.of(share, self.form)
        code, form, (lines, length) = slab.code, self.form, self.shape
        depth, lanes = form.depth, form.processor.lanes
        panel = Matrix(scratch, 8 * length)
        run, roots = panel.corner(depth, 0), Matrix(panel.address(depth + lines, 0), 8)

        for start in code.range(0, slab.length, _PANELS_IN_A_RUN * depth):
            clear(run.start, lines * length, lanes)
            for first in code.range(start, (start + _PANELS_IN_A_RUN * depth).at_most(slab.length), depth):
                count = (slab.length - first).at_most(depth)
                slab.weigh(first, count, panel, roots)
                self._multiply(slab, first, count, panel, roots, run)
            add_into(result, run.start, lines * length, lanes)

    def _multiply(self, slab: Slab, first: Value, count: Value, panel: Matrix, roots: Matrix, sums: Matrix) -> None:
        code, form, lanes = slab.code, self.form, self.form.processor.lanes
        n, width, height = form.x.columns, self.processor.padded(form.x.columns + form.y.columns), form.processor.height
        tiles = sum(len(range(0, min(n, j + ACROSS * lanes), height)) for j in range(0, width, ACROSS * lanes))
        next_block, is_beyond_cache = slab.prefetcher(first, tiles), plan.outgrows_cache(n, form.y.columns)

        def add_tile(i: Value, j: Value, tile: Tile) -> None:
            def each_step(k: Value) -> None:
                next_block(k)
                if is_beyond_cache:
                    panel.address(k, i + CACHE_LINE // 8).prefetch()

            if is_beyond_cache:
                for place in tile.places():
                    sums.corner(i, j).address(*place).prefetch()
            for place, total in tile.product(panel.corner(0, i), panel.corner(0, j), count, each_step).items():
                sums.corner(i, j).add(*place, total)

        for strip in code.range(0, width, ACROSS * lanes):
            end = (strip + ACROSS * lanes).at_most(width)
            for i in code.range(0, end.at_most(n), height):
                j = i.where(i.compare(">", strip), strip)  # nothing left of the diagonal
                for vectors in code.cases((end - j) // lanes, range(1, min(ACROSS, width // lanes) + 1)):
                    add_tile(i, j, Tile(code, min(height, n), vectors, lanes))

        for j, vectors in strips(code, width, lanes):
            tile = Tile(code, 1, vectors, lanes)
            totals, squares = tile.filled(), tile.filled()
            for place, root, z in tile.factors(roots, panel.corner(0, j), count):
                totals[place].value = root.math("fma", z, totals[place].value)
                squares[place].value = z.math("fma", z, squares[place].value)
            for line, variables in enumerate((totals, squares), self.processor.padded(n)):
                for place, variable in variables.items():
                    sums.corner(line, j).add(*place, variable.value)

    def finish(self, result: Value) -> None:
        """Fill in the lower triangle."""
        code, sums = result.code, Matrix(result, 8 * self.shape[1])
        for i in code.range(1, self.form.x.columns):
            for j in code.range(0, i):
                sums.store(i, j, sums.load(j, i, 1))
