"""64-bit numbers in a program that has x64 switched off."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A float64 or complex128 array held as its raw bits, which no `jit` will round.

    The words lie along an extra last axis, so slicing and `vmap` treat `words` like the array itself.
    """

    words: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[:-1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.words.shape[-1] == 2 else np.complex128)

    def __getitem__(self, index: Any) -> "Packed":
        return Packed(self.words[*np.index_exp[index], :])

    def astype(self, dtype: DTypeLike) -> Array:
        """The values; a 64-bit `dtype` needs x64 on."""
        if jnp.finfo(dtype).bits < 64:
            return functools.reduce(jnp.add, reversed(split(self))).astype(dtype)
        return _join_complex(_float64, self.words).astype(dtype)


Numbers = Array | Packed


def pack(values: Array | np.ndarray) -> Packed:
    """`values` as float64 or complex128 bits. NumPy, which must have such a type already, stays on the host."""
    if isinstance(values, np.ndarray):
        return Packed(cast(Array, values[..., None].view(np.uint32)))
    parts = (values.real, values.imag) if jnp.iscomplexobj(values) else (values,)
    return Packed(jnp.stack([word for part in parts for word in _words(part)], -1))


def is_packed(node: object) -> bool:
    return isinstance(node, Packed)


def to_host(values: Numbers) -> np.ndarray:
    """The exact values, as NumPy."""
    if not isinstance(values, Packed):
        return np.asarray(values)
    return np.ascontiguousarray(values.words).view(values.dtype)[..., 0]


def checksum(tree: object, depth: int) -> Array:
    """A hash of the Packed arrays in `tree`, for each index of their first `depth` axes. Zeros hash to zero."""
    total = 0
    for words in jax.tree.leaves(tree):
        # Odd multipliers, with a shift between them so that sums and multiples of the words do not carry over.
        mixed = words * np.uint32(0x9E3779B1)
        mixed = (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)
        total = total + mixed.sum(tuple(range(depth, words.ndim)), dtype=np.uint32)[..., None]
    return cast(Array, total)[..., 0]


def split(values: Numbers) -> tuple[Array, ...]:
    """Single-precision terms, largest first, whose exact sum is `values`. Uses 32-bit arithmetic only."""
    if isinstance(values, Packed):
        return _join_complex(_float32_terms, values.words)
    if jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize == 8:
        return split(pack(values.astype(jnp.float64)))
    if jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize == 4:
        # The cut of `_float32_terms`, so that equal numbers of either type cancel term by term.
        size = jnp.abs(values).astype(jnp.uint32)
        cut = 8 - jnp.minimum(lax.clz(size), 8)
        head = size >> cut << cut
        return tuple(jnp.where(values < 0, -1.0, 1.0) * t.astype(jnp.float32) for t in (head, size - head))
    return (values.astype(jnp.complex64 if jnp.iscomplexobj(values) else jnp.float32),)


def to_single(values: Array) -> Array:
    """`values` rounded to single precision, in their own type. XLA may drop a cast there and back."""
    if jnp.iscomplexobj(values):
        return lax.complex(to_single(values.real), to_single(values.imag))
    return lax.reduce_precision(values, exponent_bits=8, mantissa_bits=23)


def minus(values: Numbers, terms: tuple[Array, ...], dtype: DTypeLike) -> Array:
    """`values - sum(terms)` in `dtype`, rounded only after the large parts have cancelled."""
    own = split(values) if jnp.finfo(dtype).bits < 64 else (values,)
    difference = None
    for place in range(max(len(own), len(terms))):
        step = own[place].astype(dtype) if place < len(own) else 0
        if place < len(terms):
            step = step - jnp.broadcast_to(terms[place].astype(dtype), values.shape)
        difference = step if difference is None else difference + step
    return jnp.asarray(difference)


def _join_complex(decode: Callable[[Array], T], words: Array) -> T:
    if words.shape[-1] == 2:
        return decode(words)
    return jax.tree.map(lax.complex, decode(words[..., :2]), decode(words[..., 2:]))


def _words(values: Array) -> tuple[Array, Array]:
    """The low and high words of `values` as float64."""
    if values.dtype == jnp.float64:
        # A cast straight to pairs of words, fused with a sum before it, crashes XLA's CPU backend in jax 0.10.2.
        bits = lax.bitcast_convert_type(values, jnp.uint64)
        return (bits & 0xFFFFFFFF).astype(jnp.uint32), (bits >> 32).astype(jnp.uint32)
    bits = lax.bitcast_convert_type(values, jnp.uint32)
    exponent = bits >> 23 & 0xFF
    exponent = jnp.where(exponent == 0xFF, 0x7FF, exponent + 1023 - 127)
    high = bits & jnp.uint32(1 << 31) | exponent << 20 | bits >> 3 & 0xFFFFF
    return jnp.where(values == 0, 0, bits << 29), jnp.where(values == 0, 0, high)


def _float64(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.float64)


def _float32_terms(words: Array) -> tuple[Array, ...]:
    """Cut the 53 significant bits of a float64 into runs of 24, 24 and 5."""
    low, high = words[..., 0], words[..., 1]
    exponent = (high >> 20 & 0x7FF).astype(jnp.int32) - 1023 + 127
    sign_and_exponent = high & jnp.uint32(1 << 31) | jnp.clip(exponent, 0, 255).astype(jnp.uint32) << 23
    unit = lax.bitcast_convert_type(sign_and_exponent, jnp.float32)
    fraction = ((high & 0xFFFFF) << 3 | low >> 29, low >> 5 & 0xFFFFFF, low & 0x1F)
    first, second, third = (run.astype(jnp.float32) for run in fraction)
    return unit * (1 + first * 2.0**-23), unit * (second * 2.0**-47), unit * (third * 2.0**-52)
