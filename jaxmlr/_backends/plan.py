"""From a shape and a machine to a route and its block sizes: every threshold, with its reason.

Only the shape of a kernel's register tiles stands with that kernel.

The CPU's figures were measured on two AVX-512 cores. The NVIDIA figures have not been measured on a card.
"""

import enum
import os

import jax

from jaxmlr._backends.cpu import processor
from jaxmlr._backends.cuda import card
from jaxmlr._jax.blocks import even_size
from jaxmlr._jax.machine import Machine

LONGEST_DIGIT_CHUNK = 1 << 16  # products of bytes then add up to 2^30 at most, and of whole numbers to 2^62
DIGIT_STEP = 128  # the samples that the matrix units take at a time
UNROLLED_ELIMINATION = 4  # up to this many inputs, elimination is a handful of fused operations
SAMPLES_PER_REFLECTION = 64  # a CPU kernel's QR reads its panel once for each input, so that should stay in cache
MOST_REFLECTED_INPUTS = 768  # beyond this LAPACK's blocked QR is faster than that kernel
WIDTH_WORTH_A_COPY = 128  # from here, transposing a matrix costs little beside its product
MAPPED_BYTES = 1 << 27  # a larger file is never read whole, since memory may be capped in ways we cannot see
BATCHES_IN_FLIGHT = 2  # one on the device while the next is fetched

_STREAM_BYTES = 1 << 25  # large enough to hide a launch, and small beside any memory
FEWEST_CPU_KERNEL_ELEMENTS = 1 << 16  # below this the solve takes most of the time, and XLA alone compiles soonest
_FEWEST_KERNEL_ELEMENTS = 1 << 20  # below this the time goes into launches, and plain XLA compiles soonest
_FEWEST_DIGIT_SAMPLES = 1024  # below this, recombining the products costs more than the digits save
_FEWEST_KERNEL_ELIMINATIONS = 256  # from here cuSOLVER's batched Cholesky costs more than the products did


class Route(enum.Enum):
    """The ways to the sums. Digits need a second route, for columns with spikes."""

    XLA = "plain XLA"
    TILES = "Triton kernel in float64"
    DIGITS_THEN_TILES = "int8 digits, or for spikes the Triton kernel in float64"
    DIGITS_THEN_XLA = "int8 digits, or for spikes plain XLA"


class Cholesky(enum.Enum):
    """The ways to an inverse Cholesky factor."""

    LIBRARY = enum.auto()
    ELIMINATION = enum.auto()
    HALVES = enum.auto()
    CPU_KERNEL = enum.auto()
    GPU_KERNEL = enum.auto()


def route(d: int, n: int, m: int, is_real_single: bool, machine: Machine) -> Route:
    if machine.platform != "cuda" or not is_real_single or machine.members * d * (n + m) < _FEWEST_KERNEL_ELEMENTS:
        return Route.XLA
    present, is_long = card.current(), d >= _FEWEST_DIGIT_SAMPLES
    if not present.has_fast_float64:
        return Route.DIGITS_THEN_XLA if is_long else Route.XLA
    if not present.has_kernels:
        # XLA tunes its int8 product for many seconds, which only a very wide problem wins back.
        return Route.DIGITS_THEN_XLA if is_long and n > 512 else Route.XLA
    if n <= 4 and d <= 64:  # a tile would be nearly all padding
        return Route.XLA
    # Up to two tiles across, float64 products keep up with the memory.
    return Route.DIGITS_THEN_TILES if is_long and n > 128 else Route.TILES


def has_cpu_kernel(n: int, m: int, machine: Machine) -> bool:
    if machine.platform != "cpu" or not machine.has_float64 or machine.is_exported:
        return False
    # Every thread keeps all the sums, twice. Where those are many, XLA's threads divide them instead.
    return m <= 1024 and processor.cores() * n * (n + m) <= 1 << 25 and processor.current() is not None


def uses_cpu_kernel(d: int, n: int, m: int, machine: Machine) -> bool:
    """Within a program."""
    return machine.members * d * (n + m) >= FEWEST_CPU_KERNEL_ELEMENTS and has_cpu_kernel(n, m, machine)


def repays_compiling(d: int, n: int, m: int) -> bool:
    """Whether a second, faster way through the samples is worth compiling. An export's sizes may be unknown."""
    return isinstance(size := d * (n + m), int) and size >= 16 * FEWEST_CPU_KERNEL_ELEMENTS


def fuses_loss(n: int, m: int, machine: Machine) -> bool:
    """The kernel needs the model in cache. XLA can split only its own products over devices."""
    return n * max(m, 16) <= 1 << 16 and machine.members == 1 and machine.devices == 1


def threads_and_slabs(problems: int, d: int, n: int, m: int) -> tuple[int, int]:
    """The threads of a CPU kernel, and the slabs of each problem. Waking a thread costs about 2^18 products."""
    threads = max(1, min(processor.cores(), problems * d * (n + 16) * (n + m) >> 19))
    slabs = max(1, threads // max(problems, 1))
    return min(threads, max(problems, 1) * slabs), slabs


def threads_of_elimination(problems: int, n: int) -> int:
    """An elimination waits on its own results, so it takes as long as the sums of 2 n samples."""
    return min(threads_and_slabs(problems, 2 * n, n, 0)[0], max(problems, 1))


def outgrows_cache(n: int, m: int) -> bool:
    """Whether a panel and the sums are so large that copying the one and prefetching the other pays."""
    return n * (n + m) > 1 << 20


def samples_per_panel(n: int, m: int) -> int:
    """A narrow panel stays in the first cache. A wide one cannot, and is deep so that the sums are seldom visited."""
    return 64 if n + m <= 256 else 128


def inputs_per_band(depth: int) -> int:
    """The part of a panel that meets every strip of it in turn fills half of the second cache, in whole tiles."""
    return (1 << 16) // depth // 24 * 24


def unrolls_products(n: int, m: int, lanes: int) -> bool:
    """Whether a sample's products are so few, about five tiles, that a kernel can list them all."""
    return n * (n + 2 * m + lanes) <= 240 * lanes


def cholesky(n: int, is_float64: bool, machine: Machine) -> Cholesky:
    if is_float64 and has_cpu_kernel(1, 1, machine):
        return Cholesky.CPU_KERNEL if n <= 192 else Cholesky.HALVES  # beyond that the matrix leaves the cache
    if n <= UNROLLED_ELIMINATION and machine.members > 1:
        return Cholesky.ELIMINATION
    # From 32 LAPACK starts threads, which spin long after the call and take the cores from XLA.
    if machine.platform == "cpu" and n >= 32:
        return Cholesky.ELIMINATION if n <= 160 else Cholesky.HALVES
    is_large_batch = machine.platform == "cuda" and machine.members >= _FEWEST_KERNEL_ELIMINATIONS
    fits_a_warp = is_float64 and n <= 32
    return Cholesky.GPU_KERNEL if is_large_batch and fits_a_warp and card.current().has_kernels else Cholesky.LIBRARY


def temporary_elements(machine: Machine) -> int:
    """The size of a temporary: a CPU wants it in cache, and an accelerator wants few, large launches."""
    return 1 << 18 if machine.platform == "cpu" else 1 << 24


def sample_blocks(d: int, n: int, m: int, short_sums: bool, machine: Machine) -> tuple[int, int]:
    """The samples in a block of a pass, and the lanes into which it is cut. Short sums round less, and are slower."""
    if machine.platform != "cpu":
        return even_size(d, max(1024, temporary_elements(machine) // ((n + m) * machine.members))), 1
    cached = max(1024, min(4096, 2**16 // (n + m)))  # under 1024 samples a product does not reach full speed
    if n + m > 192 or machine.members > 1 or d < 8192:
        return even_size(d, cached), 1
    # One small product runs on one core, so narrow data is cut into lanes that run side by side.
    lanes = min(d, 4 * cached) // 256 if short_sums else 4
    return even_size(d, 4 * cached, lanes) // lanes * lanes, lanes


def outputs_per_pass(m: int, machine: Machine) -> int:
    """Many outputs are taken in blocks, so that the widened y stays in cache, or within a card's memory."""
    return even_size(m, 512 if machine.platform == "cpu" else 8192) if m > 1024 else m


def projects_outputs(d: int, n: int, m: int, machine: Machine) -> bool:
    """Whether there are so many outputs that their n×m cross products had better never be held together."""
    is_local_cpu = machine.platform == "cpu" and not machine.sample_axes and machine.members == 1
    fits_in_scratch = d <= 1 << 13 and d * n <= 1 << 23  # the orthonormal columns are a copy of x
    # With few columns the products are cheap in any precision, and QR is harder to match.
    return is_local_cpu and fits_in_scratch and min(d, n) >= 96 and m >= max(512, 2 * min(d, n))


def projects_folds(folds: int, d: int, n: int, m: int, machine: Machine) -> bool:
    """The same for training sets of d samples, all of whose factors are then held together."""
    return projects_outputs(d, n, m, machine) and folds * n * min(d, n) <= 1 << 26


def rotates_inputs(d: int, n: int) -> bool:
    """Whether one QR, which leaves d inputs, costs less than the folds save by not multiplying all n."""
    return n >= 3 * d


def outputs_per_projection(d: int, n: int, m: int, machine: Machine) -> int:
    """A block of y should stay in the outer cache, and be wide enough for a fast product."""
    return even_size(m, min(1008, max(48, 8 * temporary_elements(machine) // max(d, n))), 24)


def gram_tile(n: int) -> int:
    """Tiles skip half of the Gram matrix, but small or many ones run slowly or take long to compile."""
    return n if n < 192 else even_size(n, max(128 if n <= 512 else 256, n // 8), 16)


def transposes_first(machine: Machine) -> bool:
    """Whether products run faster on a transposed copy of the block."""
    return machine.platform == "cpu" and machine.members == 1


def always_sums_exactly(d: int, n: int, m: int, machine: Machine) -> bool:
    """Whether a problem is so small that compiling a cheaper sum for its residuals would cost more than it saves."""
    return machine.members * d * n * max(m, 64) <= 1 << 28


def skips_null_space(d: int, n: int, m: int) -> bool:
    """At full rank a derivative needs half the products."""
    return n < d and repays_compiling(d, n, m)


def samples_per_qr(d: int, n: int, m: int, machine: Machine) -> int:
    """Each block also carries the n×n triangle, which 8 n samples make a small share of the work."""
    return even_size(d, max(8 * n, temporary_elements(machine) // (2 * (n + m) * machine.members)))


def reflects_outputs(k: int, n: int, m: int) -> bool:
    """In a QR of k samples, reflecting a few outputs along with x is cheaper than forming Q."""
    return 2 * m <= n <= k


def gains_go_on_outputs(samples: int, outputs: int) -> bool:
    """In scoring, the gains scale the smaller side of the one product; the outputs' side has the slower layout."""
    return outputs < samples // 4


def samples_per_scan(d: int, width: int, machine: Machine) -> int:
    """For a pass that does little with each of `width` numbers, where the loop's own cost would show."""
    return even_size(d, max(4096, temporary_elements(machine) // width))


def shares_one_product(n: int, m: int) -> bool:
    """Whether outputs with their own weights should take their Gram matrices from the n²/2 products of the inputs."""
    return m >= 16 and n <= 128


def samples_per_shared_product(d: int, pairs: int, machine: Machine) -> int:
    """The pairs' products are read once for hundreds of outputs, so they may be larger than the cache."""
    return even_size(d, max(256, 8 * temporary_elements(machine) // pairs))


def outputs_per_shared_product(d: int, n: int, m: int, machine: Machine) -> int:
    """That product needs a few hundred outputs to run at full speed, and reads the samples in blocks itself."""
    return even_size(m, max(256, problems_per_block(m, 8 * (n * n + d), machine)))


def elements_of_a_solve(d: int, n: int, m: int, factors: int) -> int:
    """The data, and about four matrices for each factor."""
    return d * (n + m) + 4 * n * min(n, d) * factors


def problems_per_block(count: int, elements: int, machine: Machine) -> int:
    """An accelerator's kernels read the samples in place, so there a block can be far larger than a temporary."""
    budget = temporary_elements(machine) * (2 if machine.platform == "cpu" else 8)
    return even_size(count, max(1, budget // (elements * machine.members)))


def repairs_per_block(count: int, elements: int, machine: Machine) -> int:
    """A block is solved in full even for one failure, so it is no larger than the device needs to be busy."""
    return min(problems_per_block(count, elements, machine), 16 if machine.platform == "cpu" else 256)


def scoring_blocks(d: int, k: int, m: int, ridges: int, machine: Machine) -> tuple[int, int]:
    """The samples and outputs whose residuals, under every ridge, make a few temporaries."""
    budget = 4 * temporary_elements(machine) // ridges
    outputs = even_size(m, max(256, budget // 4096))
    return even_size(d, max(128, budget // max(outputs, k // 2))), outputs


def scores_all_at_once(d: int, k: int, m: int, ridges: int) -> bool:
    """Whether three products in float64 cost so much less than one for each ridge that they are worth compiling."""
    return 3 * (d * k + d * m + k * m) < ridges * d * m and ridges * d * k * m >= 1 << 30


def samples_per_scoring_product(d: int) -> int:
    """Enough for a product at full speed, since all the outputs of these samples are held in float64."""
    return even_size(d, 256)


def samples_per_gather(usual: int, n: int, m: int, machine: Machine) -> int:
    """Folds are gathered a block at a time. From 8 n samples, merging a block costs little beside measuring it."""
    return even_size(usual, max(1024, 8 * n, 4 * temporary_elements(machine) // (n + m)))


def folds_per_group(count: int) -> int:
    """The moments of a group of folds are held together, and so are those of all groups: the root balances the two."""
    return count if count <= 16 else even_size(count, round(count**0.5))


def outputs_per_validation(problems: int, d: int, n: int, folds: int) -> int:
    """Each output needs its column of y, and n float64 numbers in each of the moments that are held together."""
    return max(1, device_budget() // max(1, 8 * problems * (d + n * (4 + 4 * folds_per_group(folds)))))


def digit_blocks(d: int, n: int, m: int, machine: Machine) -> tuple[int, int, int]:
    """The samples in a block, the samples in one of its chunks, and the outputs taken at a time."""
    budget = 16 * temporary_elements(machine) // machine.members  # digits are bytes, and wanted in bulk
    height = even_size(d, max(budget // (n + min(m, n)), DIGIT_STEP), DIGIT_STEP)
    # Short chunks fill the card and confine a spike; long ones leave fewer products to recombine.
    chunks = -(-height // min(max(64 * n, 4096), LONGEST_DIGIT_CHUNK))
    chunk = -(-height // (chunks * DIGIT_STEP)) * DIGIT_STEP
    return height, chunk, even_size(m, budget // (chunks * max(chunk, 9 * n)), 16)


def device_budget() -> int:
    """How many bytes one call may put on the device, leaving room for its scratch and for the caller's arrays."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] // 3
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 6 if hasattr(os, "sysconf") else 1 << 32


def samples_per_batch(sample_bytes: int, n: int) -> int:
    """For streaming a host array: enough samples that merging the n×n summaries costs little beside forming them."""
    return max(_STREAM_BYTES // sample_bytes, min(8192, 4 * n))


def padded_length(d: int) -> int:
    """Odd batches of a stream are padded to a power of two, so that few lengths compile."""
    return max(1024, 1 << (d - 1).bit_length())


def is_worth_padding(elements: int, d: int) -> bool:
    """For an eager call: whether the padded samples cost little beside the second that a new length compiles for."""
    return d > 0 and elements * padded_length(d) <= d << 21


def samples_per_prediction(k: int, n: int, m: int) -> int:
    """Host arrays are predicted in blocks that stay in cache, and whose lengths are few."""
    least, most = (1 << 14) // (n + m), max(256, (1 << 20) // (n + m))
    return 1 << (max(1, least, min(k, most)) - 1).bit_length()
