"""Bedrock's frames, and botocore's model of its requests. Shares no code with the product."""

import base64
import functools
import json
import re
import struct
import zlib

from botocore.session import Session
from botocore.validate import validate_parameters


def frame(headers, payload, *, other_headers=b""):
    head = other_headers + b"".join(
        struct.pack(f">B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    data = prelude(16 + len(head) + len(payload), len(head)) + head + payload
    return data + struct.pack(">I", zlib.crc32(data))


def prelude(size, header_bytes):
    lengths = struct.pack(">II", size, header_bytes)
    return lengths + struct.pack(">I", zlib.crc32(lengths))


def frames(*events):
    """Each event is `{type: fields}`, as botocore gives it."""
    return b"".join(
        frame(
            {":message-type": "exception", ":exception-type": name}
            if name.endswith("Exception")
            else {":message-type": "event", ":event-type": name},
            json.dumps(fields).encode(),
        )
        for event in events
        for name, fields in event.items()
    )


def start(index=0, **fields):
    return {"contentBlockStart": {"contentBlockIndex": index, "start": fields}}


def delta(index=0, **fields):
    return {"contentBlockDelta": {"contentBlockIndex": index, "delta": fields}}


def stop(index=0):
    return {"contentBlockStop": {"contentBlockIndex": index}}


def ending(reason="end_turn"):
    return {"messageStop": {"stopReason": reason}}


def call(index, id, name, arguments, **fields):
    use = {"toolUseId": id, "name": name, **fields}
    return [start(index, toolUse=use), delta(index, toolUse={"input": arguments}), stop(index)]


@functools.cache
def request_shape():
    service = Session().get_service_model("bedrock-runtime")
    return service.operation_model("ConverseStream").input_shape


def validate(body):
    validate_parameters({"modelId": "m", **body}, request_shape())
    check_limits(body, request_shape())


def check_limits(value, shape):
    """What the model states, but botocore leaves to the server: enums, patterns and maxima."""
    if shape.type_name == "structure" and not shape.is_document_type:
        for name, inner in value.items():
            check_limits(inner, shape.members[name])
    elif shape.type_name == "list":
        for inner in value:
            check_limits(inner, shape.member)
    elif shape.type_name == "blob":
        assert base64.b64decode(value, validate=True)
    elif shape.type_name == "string":
        assert not shape.enum or value in shape.enum
        assert len(value) <= shape.metadata.get("max", len(value))
        assert re.fullmatch(shape.metadata.get("pattern", "(?s).*"), value)
