"""Connections and bounded reads. Only `via_httpx` loads httpx."""
