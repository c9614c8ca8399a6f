"""The module paths that pickles from 0.1.0 name, and that have since moved. Each class converts its own old state."""

import sys
import types

from jaxmlr._jax.bits import Packed
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Gram, Root
from jaxmlr._results.storage import Kind
from jaxmlr._ridge_cv import RidgeCVFit
from jaxmlr._solve.report import Status

_MOVED: dict[str, list[type]] = {
    "_bits": [Packed],
    "_products": [],
    "_products.moments": [Moments],
    "_products.scatter": [Gram, Root],
    "_ridge": [RidgeCVFit],
    "_solve.types": [Status],
    "_storage": [Kind],
}

for _path, _classes in _MOVED.items():
    sys.modules[f"jaxmlr.{_path}"] = _module = types.ModuleType(f"jaxmlr.{_path}")
    vars(_module).update({cls.__name__: cls for cls in _classes}, __path__=[])
