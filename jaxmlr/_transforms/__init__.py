"""How the solve of one problem meets the caller's meshes, `grad` and `vmap`, and batches of problems.

A call passes through these in turn, and each adds nothing for a caller who does not use it:
`sharding`, `derivative`, `vmap`, `batch`.
"""
