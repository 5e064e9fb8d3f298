"""Connections and bounded reads. Importing `connections` alone does not load httpx."""
