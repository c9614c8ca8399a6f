"""The routes for NVIDIA cards, and their Triton kernels, one to a file.

Triton is optional and slow to import, so a kernel is imported where it is used, once the plan has chosen it.
"""
