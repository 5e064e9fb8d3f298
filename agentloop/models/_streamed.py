"""Other names for `Reply`."""

from ._protocol import DeltaSink, Reply, require_reply

__all__ = ["DeltaSink", "StreamedReply", "as_streamed"]

StreamedReply = Reply


def as_streamed(reply: Reply) -> Reply:
    require_reply(reply)
    return reply
