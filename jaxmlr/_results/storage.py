"""The file format of a Summary, which docs/scaling.md describes."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmlr._inputs.frames import Labels
from jaxmlr._jax.bits import pack, to_host
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Gram, Root

FORMAT = "jaxmlr.Summary"
VERSION = 1

# Each float64 entry's axes, and the field of Moments or of its scatter that holds it.
_MEANS = {
    "weight": ("", "weight"),
    "row_count": ("", "sample_count"),
    "x_origin": ("n", "x_origin"),
    "y_origin": ("m", "y_origin"),
    "x_mean": ("n", "x_mean"),
    "y_mean": ("m", "y_mean"),
}
_SCATTERS = {
    "gram": {"gram_xx": ("nn", "xx"), "gram_xy": ("nm", "xy"), "gram_yy": ("m", "yy")},
    "root": {"root_x": ("nn", "x"), "root_y": ("nm", "y"), "root_rest_norm": ("m", "rest")},
}


class Kind(NamedTuple):
    """What a Summary remembers of its input.

    Attributes:
        x_precision: that of the coarsest column of x. Integers count as float64.
        precision: that of the results.
        one_output: whether y came without an axis for the outputs.
        mixed_precision: which columns of x were in single precision, if only some were.
        labels: the names of the columns of x, if it had any.
        y_labels: the same for y.
    """

    x_precision: str
    precision: str
    one_output: bool
    mixed_precision: tuple[bool, ...] | None = None
    labels: Labels = None
    y_labels: Labels = None

    @property
    def x_is_single(self) -> bool | tuple[bool, ...]:
        return self.mixed_precision or self.x_precision == "float32"

    def joined(self, other: "Kind") -> "Kind":
        """The Kind of a sum, which is only as precise as its coarser part, whose name sorts first."""
        single = np.logical_or(self.x_is_single, other.x_is_single)
        mixed = tuple(np.ravel(single).tolist()) if single.any() and not single.all() else None
        x_precision, precision = min(self.x_precision, other.x_precision), min(self.precision, other.precision)
        labels = self.labels or other.labels, self.y_labels or other.y_labels
        return Kind(x_precision, precision, self.one_output, mixed, *labels)


def encode(moments: Moments, kind: Kind) -> dict[str, Any]:
    """The entries of a file, for stowed moments."""
    form = "gram" if isinstance(moments.scatter, Gram) else "root"
    entries: dict[str, Any] = {
        name: to_host(getattr(holder, field))
        for holder, table in ((moments, _MEANS), (moments.scatter, _SCATTERS[form]))
        for name, (_, field) in table.items()
    }
    if form == "root":
        with np.errstate(over="ignore"):
            entries["root_rest"] = entries["root_rest_norm"] ** 2
    optional = {"x_is_single": kind.mixed_precision, "x_labels": kind.labels, "y_labels": kind.y_labels}
    entries |= {name: value for name, value in optional.items() if value is not None}
    scalars = {"x_precision": kind.x_precision, "precision": kind.precision, "one_output": np.bool_(kind.one_output)}
    return {"format": FORMAT, "version": VERSION, "form": form, **scalars, **entries}


def decode(entries: Mapping[str, Any]) -> tuple[Moments, Kind]:
    form, (*lead, n), (*_, m) = str(entries["form"]), entries["x_mean"].shape, entries["y_mean"].shape

    def numbers(name: str, axes: str) -> np.ndarray:
        if name == "root_rest_norm":
            squared = numbers("root_rest", axes)  # which every file has, though it may have left the range
            if name not in entries:
                return np.sqrt(squared)
        array = entries[name]
        if array.shape != (*lead, *({"n": n, "m": m}[axis] for axis in axes)) or array.dtype.name != "float64":
            raise ValueError(f"{name} is {array.dtype}{list(array.shape)}")
        if name in ("weight", "row_count", "root_rest") and (array < 0).any():
            raise ValueError(f"{name} is negative")
        return np.array(array, np.float64, order="C")

    def optional(name: str, kind: type, length: int) -> tuple | None:
        return tuple(np.asarray(entries[name], kind).reshape(length).tolist()) if name in entries else None

    scalars = str(entries["x_precision"]), str(entries["precision"]), bool(entries["one_output"].item())
    kind = Kind(*scalars, optional("x_is_single", bool, n), optional("x_labels", str, n), optional("y_labels", str, m))
    if not {kind.x_precision, kind.precision} <= {"float32", "float64"} or 0 in (n, m) or (kind.one_output and m > 1):
        raise ValueError(f"{scalars} is impossible for {n} inputs and {m} outputs")

    def fields(table: dict[str, tuple[str, str]]) -> dict[str, Any]:
        return {field: pack(numbers(name, axes)) for name, (axes, field) in table.items()}

    return Moments(**fields(_MEANS), scatter=(Gram if form == "gram" else Root)(**fields(_SCATTERS[form]))), kind


def save(path: str | os.PathLike[str], entries: dict[str, Any]) -> None:
    target = Path(path)
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):  # not ours to replace
        with target.open("wb") as file:
            return np.savez(file, allow_pickle=False, **entries)
    target = target.resolve()
    partial, replaces = target.with_name(f".jaxmlr-{uuid.uuid4().hex}"), target.exists()
    try:
        partial.touch(0o600 if replaces else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **entries)
            file.flush()
            os.fsync(file.fileno())
        if replaces:
            with contextlib.suppress(PermissionError, AttributeError):
                os.chown(partial, target.stat().st_uid, target.stat().st_gid)
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> tuple[Moments, Kind]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                if str(archive.get("format")) != FORMAT:
                    raise ValueError("it was not written by Summary.save")
                if 1 <= (version := archive["version"].item()) <= VERSION:
                    return decode(archive)
        except Exception as error:  # zipfile and NumPy raise a dozen kinds, MemoryError for a false header among them
            raise ValueError(f"{path} is truncated, damaged or not a jaxmlr Summary: {error!r}") from error
    raise ValueError(f"{path} has format version {version}, and this release reads up to {VERSION}; upgrade jaxmlr.")
