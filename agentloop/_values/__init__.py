"""Frozen values and their JSON form. Nothing here does I/O."""
