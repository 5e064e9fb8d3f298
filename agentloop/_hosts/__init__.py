"""Callers that are not on Trio, and users' code that is not: the crossings between the loops.

Only `from_asyncio` and `to_asyncio` import asyncio, and they are loaded on first use.
"""
