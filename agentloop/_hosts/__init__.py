"""Callers that are not on Trio, and users' code that is not: the crossings between the loops.

The rest of the package uses `crossings`, `blocks` and `sync`, none of which imports asyncio.
"""
