"""The kernel for refinement: the residuals r of a model, and their sums against the inputs, in one pass."""

from jaxmlr._backends.cpu.code import Matrix, Value
from jaxmlr._backends.cpu.kernel import Share
from jaxmlr._backends.cpu.panel import PanelKernel, Slab, Step, Tile, line_length, strips


class SlopesKernel(PanelKernel):
    """Gives Σ w [u 1] r as heads that add up exactly and small tails, and at the end a line of Σ w r².

    Its operands are the model (n + 2, line), which holds Aᵀ, the intercepts and the scales of r; an anchor for each
    line of heads; and a flag for exact sums. An anchor is so much larger than any partial sum that adding it
    rounds that sum to a fixed step, and what is lost in doing so can be recovered.
    """

    @property
    def half(self) -> int:
        """The lines of heads, and of tails. The last is for the ones."""
        return self.processor.padded(self.form.x.columns) + 1

    @property
    def shape(self) -> tuple[int, int]:
        return 2 * self.half + 1, line_length(self.form.y.columns, self.form.working)

    @property
    def _panel_length(self) -> int:
        """For u, v and the weights."""
        return line_length(self.half + self.processor.padded(self.form.y.columns), self.form.working)

    @property
    def scratch(self) -> int:
        return self.form.depth * self._panel_length + 8

    def emit(self, share: Share, result: Value, scratch: Value) -> None:
        slab = Slab.of(share, self.form)
        code, form, (lanes, height) = slab.code, self.form, self.form.processor[-2:]
        n, y_column, m = form.x.columns, self.half - 1, self.processor.padded(form.y.columns)
        model, anchors = form.matrix(share.operands[4].start, self.shape[1]), form.matrix(share.operands[5].start, 1)
        sums, panel = Matrix(result, 8 * self.shape[1]), form.matrix(scratch, self._panel_length)
        outputs, weights = panel.corner(0, y_column), panel.corner(0, y_column + m)
        one = form.matrix(panel.address(form.depth, 0), 0)
        one.store(0, 0, code.full(1, 1, form.working))

        for first in code.range(0, slab.length, form.depth):
            count = (slab.length - first).at_most(form.depth)
            for i in code.range(0, form.depth):
                weights.store(i, 0, slab.weight(first + i.at_most(count - 1)).where(i.compare("<", count), 0))
            slab.widen(first, count, panel, y_column, weights, weigh=False)

            for k, vectors in strips(code, m, lanes):
                tile = Tile(code, height, vectors, lanes, form.working)
                residuals, of_strip = outputs.corner(0, k), sums.corner(0, k)
                self._weigh_residuals(tile, count, panel, model.corner(0, k), residuals, weights, of_strip)
                prefetch = slab.prefetcher(first, -(-n // height))
                for is_exact in code.cases(share.operands[6].start.word(0), (0, 1)):
                    tile = tile._replace(height=min(n, height // (1 + is_exact)))
                    for j in code.range(0, n, tile.height):
                        args = panel.corner(0, j), residuals, count, anchors.corner(j, 0), of_strip.corner(j, 0)
                        self._add_slopes(tile, bool(is_exact), *args, prefetch)
                args = one, residuals, count, anchors.corner(y_column, 0), of_strip.corner(y_column, 0)
                self._add_slopes(tile._replace(height=1), True, *args, lambda _: None)

    def _weigh_residuals(
        self, tile: Tile, count: Value, panel: Matrix, model: Matrix, outputs: Matrix, weights: Matrix, sums: Matrix
    ) -> None:
        """Replace a strip of v by w r, and add up w r²."""
        code, n, lanes = tile.code, self.form.x.columns, tile.lanes
        errors = tile._replace(height=1).filled()
        for i in code.range(0, count, tile.height):
            by_input = self.form.matrix(panel.address(i, 0), 1)._replace(step=code.index(panel.stride))
            for (h, k), fitted in tile.product(by_input, model, n).items():
                r = (outputs.load(i + h, k, lanes) - fitted - model.load(n, k, lanes)) * model.load(n + 1, k, lanes)
                weight = weights.load(i + h, 0, 1).spread(lanes)
                r = r.where(weight.compare(">", 0), 0)
                outputs.store(i + h, k, weighed := weight * r)
                errors[0, k].value = weighed.math("fma", r, errors[0, k].value)
        for (_, k), error in errors.items():
            sums.add(2 * self.half, k, error.value)

    def _add_slopes(
        self,
        tile: Tile,
        is_exact: bool,
        inputs: Matrix,
        residuals: Matrix,
        count: Value,
        anchors: Matrix,
        sums: Matrix,
        prefetch: Step,
    ) -> None:
        def anchor(line: int) -> Value:
            return anchors.load(line, 0, 1).spread(tile.lanes)

        if is_exact:
            heads, tails = tile.filled(anchor), tile.filled()
            for place, u, r in tile.factors(inputs, residuals, count, prefetch):
                old = heads[place].value
                heads[place].value = new = u.math("fma", r, old)
                tails[place].value += u.math("fma", r, old - new)
            parts = {place: (heads[place].value - anchor(place[0]), tails[place].value) for place in heads}
        else:
            totals = tile.product(inputs, residuals, count, prefetch)
            coarse = {place: total + anchor(place[0]) - anchor(place[0]) for place, total in totals.items()}
            parts = {place: (head, totals[place] - head) for place, head in coarse.items()}
        for (h, k), (head, tail) in parts.items():
            sums.add(h, k, head)
            sums.add(h + self.half, k, tail)
