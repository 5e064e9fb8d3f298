"""A dump opens however a shell or an editor saved it."""

import pytest

from agentloop import UserMessage, dump_messages, load_messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_damage_spoils_only_its_own_character(encoding):
    """The rest is still read in the dump's own encoding."""
    dump = dump_messages([UserMessage("café ~")])
    data = dump.replace("~", "\udcff").encode(
        encoding, "surrogateescape" if "8" in encoding else "surrogatepass"
    )
    assert load_messages(data)[0].text == "café \ufffd"
