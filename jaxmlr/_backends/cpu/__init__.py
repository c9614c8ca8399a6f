"""The CPU route: vectorised kernels that llvmlite compiles for a problem's columns, whatever its number of samples.

`processor.py` and `layout.py` can always be imported. The other modules need llvmlite, which is optional.
"""
