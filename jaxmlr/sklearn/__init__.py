"""scikit-learn's dense least-squares estimators, solved by jaxmlr. Changing the import is enough.

Each extends its namesake, and so has its parameters and defaults. Results are NumPy arrays, in float32 if X is
float32 and otherwise in float64, whatever JAX's x64 setting.
"""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError("jaxmlr.sklearn needs scikit-learn: pip install scikit-learn.", name="sklearn")

from jaxmlr.sklearn._linear import LinearRegression, Ridge
from jaxmlr.sklearn._ridge_cv import RidgeCV

__all__ = ["LinearRegression", "Ridge", "RidgeCV"]
