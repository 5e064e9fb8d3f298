"""Connections and bounded reads. Importing `leases` alone does not load httpx."""
