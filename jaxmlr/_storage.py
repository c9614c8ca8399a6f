"""The file format of a Summary, which docs/scaling.md describes."""

import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxmlr._bits import pack, to_host
from jaxmlr._products.moments import Moments
from jaxmlr._products.scatter import Gram, Root

FORMAT = "jaxmlr.Summary"
VERSION = 1
_FORMS = {"gram": Gram, "root": Root}
_PRECISIONS = ("float32", "float64")


class Kind(NamedTuple):
    """What a Summary remembers of its input's types.

    Attributes:
        x_precision: that of x, which sets the rank test. Integers count as float64.
        precision: that of the results.
        one_output: whether y came without an axis for the outputs.
    """

    x_precision: str
    precision: str
    one_output: bool


def save(path: str | os.PathLike[str], moments: Moments, kind: Kind) -> None:
    form = type(moments.scatter).__name__.lower()
    arrays = dict(zip(_array_names(form), map(to_host, (*moments[:-1], *moments.scatter)), strict=True))
    target = Path(path).resolve()
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            np.savez(file, allow_pickle=False, format=FORMAT, version=VERSION, form=form, **kind._asdict(), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> tuple[Moments, Kind]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as archive:
                entries = dict(archive) if str(archive.get("format")) == FORMAT else None
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError, ValueError) as error:
            raise ValueError(f"{path} is truncated, damaged or not a jaxmlr Summary: {error}") from error
    if entries is None:
        raise ValueError(f"{path} is not a jaxmlr Summary: it was not written by Summary.save.")
    try:
        version = int(entries["version"])
        if version <= VERSION:
            return _decode(entries)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is a damaged jaxmlr Summary: {error!r}") from error
    raise ValueError(f"{path} has format version {version}, newer than this release's {VERSION}; upgrade jaxmlr.")


def _array_names(form: str) -> list[str]:
    return [*Moments._fields[:-1], *(f"{form}_{name}" for name in _FORMS[form]._fields)]  # type: ignore[attr-defined]


def _decode(entries: dict[str, Any]) -> tuple[Moments, Kind]:
    form = str(entries["form"])
    kind = Kind(str(entries["x_precision"]), str(entries["precision"]), bool(entries["one_output"]))
    if kind.x_precision not in _PRECISIONS or kind.precision not in _PRECISIONS:
        raise ValueError(f"unknown precision in {kind}")
    (*lead, n), (*_, m) = entries["x_mean"].shape, entries["y_mean"].shape
    shapes = [(), (), (n,), (m,), (n,), (m,), (n, n), (n, m), (m,)]
    arrays: list[Any] = []
    for name, shape in zip(_array_names(form), shapes, strict=True):
        array = entries[name]
        if array.shape != (*lead, *shape) or array.dtype.name != "float64":
            raise ValueError(f"{name} is {array.dtype}{list(array.shape)}")
        arrays.append(pack(array.astype(np.float64)))
    return Moments._make([*arrays[:-3], _FORMS[form](*arrays[-3:])]), kind
