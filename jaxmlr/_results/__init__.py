"""What users keep: a Fit and its predictions, and the file format of a Summary."""

from jaxmlr._results.fit import Fit

__all__ = ["Fit"]
