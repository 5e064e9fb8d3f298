"""Hiding several secrets at once."""

import itertools

from agentloop._values.secrets import Secrets


def test_secrets_that_start_alike_are_each_hidden_whole():
    """As one issuer's tokens do, in whatever order they are known, and even if one is cut short."""
    tokens = ["eyJhbGciOiJIUzI1.old-but-longer-token", "eyJhbGciOiJIUzI1.new-token", "x"]
    text = f"Refused {tokens[1]}, x and {tokens[0][:-3]}... Next."
    for secrets in itertools.permutations(tokens):
        assert Secrets(secrets).hide(text) == "Refused [hidden], [hidden] and [hidden]... Next."
