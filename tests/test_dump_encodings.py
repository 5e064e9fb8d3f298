"""A dump opens however a shell or an editor saved it."""

import pytest

from agentloop import HistoryError, UserMessage, dump_messages, load_messages


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_dump_opens_in_any_unicode_encoding(encoding):
    dump = dump_messages([UserMessage("café 🙂")])
    assert load_messages(dump.encode(encoding))[0].text == "café 🙂"


def test_damaged_bytes_do_not_pass_as_a_whole_dump():
    data = dump_messages([UserMessage("café ~")]).encode().replace(b"~", b"\xff")
    with pytest.raises(HistoryError, match="0xff"):
        load_messages(data)
