"""The kernel for a small inverse Cholesky factor, where LAPACK would spend its time on calls and copies."""

import dataclasses

from jaxmlr._backends.cpu.code import Matrix, Value
from jaxmlr._backends.cpu.kernel import Kernel, Share, clear
from jaxmlr._backends.cpu.panel import Tile, line_length, strips
from jaxmlr._backends.cpu.processor import Processor


@dataclasses.dataclass(frozen=True)
class EliminationKernel(Kernel):
    """Turns [G I] into [R R⁻ᵀ] line by line, where G = RᵀR is its one operand, and gives R⁻ᵀ."""

    n: int
    target: Processor

    @property
    def processor(self) -> Processor:
        return self.target

    @property
    def shape(self) -> tuple[int, int]:
        return self.n, self.n

    @property
    def scratch(self) -> int:
        return self.n * line_length(2 * self.processor.padded(self.n))

    def emit(self, share: Share, result: Value, scratch: Value) -> None:
        code, n, lanes, half = share.code, self.n, self.processor.lanes, self.processor.padded(self.n)
        gram, both = Matrix(share.operands[0].start, 8 * n), Matrix(scratch, 8 * self.scratch // n)
        clear(scratch, self.scratch, lanes)
        for i in code.range(0, n):
            both.copy_line(i, gram, n, lanes)
            both.store(i, i + half, code.full(1, 1))

        for i in code.range(0, n):
            band = both.corner(0, i - i % lanes)  # from R's diagonal to that of its inverse; the rest is zero
            for j, vectors in strips(code, half + lanes, lanes):
                earlier = Tile(code, 1, vectors, lanes).product(both.corner(0, i), band.corner(0, j), i)
                for (_, k), total in earlier.items():
                    band.add(i, j + k, -total)
            root = both.load(i, i, 1).math("sqrt").spread(lanes)
            for at, width in code.vectors(half + lanes, lanes):
                band.store(i, at, band.load(i, at, width) / root)
            Matrix(result, 8 * n).copy_line(i, both.corner(0, half), n, lanes)
