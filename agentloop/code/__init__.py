"""Code mode: the model writes a program that calls its tools. Needs the `code` extra."""

from ._mode import CodeMode

__all__ = ["CodeMode"]
