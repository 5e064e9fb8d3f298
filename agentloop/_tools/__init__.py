"""Tools: plain functions made callable by a model."""
