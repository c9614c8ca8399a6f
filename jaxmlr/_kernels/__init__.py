"""Triton kernels for NVIDIA cards, one to a file.

Triton is optional and slow to import. Only `card` works without it; import the other modules where
they are used, once `card.current().has_kernels` has allowed it.
"""
