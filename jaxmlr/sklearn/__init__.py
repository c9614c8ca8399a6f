"""scikit-learn's dense least-squares estimators, solved by jaxmlr. Changing the import is enough.

Each extends its namesake, and so has its parameters and defaults. Results are NumPy arrays, whatever JAX's x64
setting. They are float64, or float32 if X is float32 and rounding y to float32 keeps its variation.
"""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError("jaxmlr.sklearn needs scikit-learn: pip install scikit-learn.", name="sklearn")

from jaxmlr.sklearn._linear import LinearRegression, Ridge
from jaxmlr.sklearn._ridge_cv import RidgeCV

__all__ = ["LinearRegression", "Ridge", "RidgeCV"]

# Pickles then name the public path.
LinearRegression.__module__ = Ridge.__module__ = RidgeCV.__module__ = __name__
