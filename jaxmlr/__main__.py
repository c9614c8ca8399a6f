"""`python -m jaxmlr`: fit a built-in problem with both solvers."""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np

import jaxmlr
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.routes import route_name
from jaxmlr._jax.machine import default_machine

T = TypeVar("T")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m jaxmlr", description="Fit y = A x + noise with both solvers.")
    parser.add_argument("-d", "--samples", type=_positive, default=100_000, help="default: %(default)s")
    parser.add_argument("-n", "--inputs", type=_positive, default=5, help="default: %(default)s")
    parser.add_argument("-m", "--outputs", type=_positive, default=3, help="default: %(default)s")
    options = parser.parse_args(arguments)
    d, n, m = options.samples, options.inputs, options.outputs

    random = np.random.default_rng(0)
    inputs = random.standard_normal((d, n), np.float32)
    truth = random.integers(-5, 6, (m, n)).astype(np.float32)
    x, y = jax.device_put((inputs, inputs @ truth.T + 0.1 * random.standard_normal((d, m), np.float32)))
    print(f"Device: {x.device.device_kind}")
    print(f"Route: {route_name(Samples(x, y), default_machine())}")
    print(f"Problem: d = {d} samples, n = {n} inputs, m = {m} outputs; A is whole numbers, the noise 0.1\n")

    closed, timing = _timed(lambda: jaxmlr.fit(x, y))
    with np.printoptions(precision=4, suppress=True, threshold=100):
        print(f"Closed form, in {timing}\nA =\n{np.asarray(closed.coef)}")
        print(f"E_LR of each row = {np.asarray(closed.row_errors)}\nE_MLR = {closed.total_error:.6g}\n")

    descent, timing = _timed(lambda: jaxmlr.fit_descent(x, y))
    print(f"Gradient descent, {descent.steps} steps in {timing}\nE_MLR = {descent.total_error:.6g}")
    print(
        f"The two solvers' A differ by at most {np.abs(np.asarray(descent.coef) - np.asarray(closed.coef)).max():.1e}"
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _timed(call: Callable[[], T]) -> tuple[T, str]:
    start = time.perf_counter()
    jax.block_until_ready(call())
    compiled = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, f"{(time.perf_counter() - compiled) * 1e3:.2f} ms (first call {compiled - start:.2f} s)"


if __name__ == "__main__":
    main()
