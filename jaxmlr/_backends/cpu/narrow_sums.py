"""The normal equations of a few columns, where widening the samples would take as long as multiplying them."""

import functools
import itertools

from jaxmlr._backends.cpu.code import Matrix, Value, Variable
from jaxmlr._backends.cpu.panel import ACROSS, Slab
from jaxmlr._backends.cpu.sums import SumsKernel

Place = tuple[int, int]  # the line of the sums, and the first column of a vector


class NarrowSumsKernel(SumsKernel):
    """Lists just the products that are needed, and widens the next panel beside them, on units that they leave idle."""

    def places(self) -> list[Place]:
        n, lanes = self.form.x.columns, self.processor.lanes
        columns = range(0, n + self.form.y.columns, lanes)
        places = [(line, j) for line in range(n) for j in columns if j + lanes > line]
        places += [(self.totals_line, j) for j in columns if self.centred]
        places += [(self.totals_line + 1, j) for j in columns if j + lanes > n]
        return sorted(places, key=lambda place: (place[1] // (ACROSS * lanes), place))

    def add_panel(self, slab: Slab, first: Value, count: Value, panel: Matrix, roots: Matrix, sums: Matrix) -> None:
        code, lanes, places = slab.code, self.processor.lanes, self.places()
        with code.when(first.compare("==", 0)):
            slab.weigh(first, count, panel, roots)
        tiles = -(-len(places) // (ACROSS * self.processor.height))
        prefetch = slab.prefetcher(first + self.form.depth, tiles)
        for start, stop in itertools.pairwise(len(places) * tile // tiles for tile in range(tiles + 1)):
            totals = {place: Variable(code.full(lanes, 0)) for place in places[start:stop]}
            for k in code.range(0, count):
                prefetch(k)
                self._add_sample(totals, panel.corner(k, 0), roots.corner(k, 0))
                if stop == len(places):  # this line is done with
                    later = (first + k + self.form.depth).at_most(slab.length - 1)
                    slab.weigh(later, 1, panel.corner(k, 0), roots.corner(k, 0))
            for place, total in totals.items():
                sums.add(*place, total.value)

    def _add_sample(self, totals: dict[Place, Variable], sample: Matrix, root: Matrix) -> None:
        lanes = self.processor.lanes
        vector = functools.cache(lambda j: sample.load(0, j, lanes))
        entry = functools.cache(lambda i: (root if i == self.totals_line else sample.corner(0, i)).load(0, 0, 1))
        for (line, j), total in totals.items():
            factor = vector(j) if line > self.totals_line else entry(line).spread(lanes)
            total.value = factor.math("fma", vector(j), total.value)
