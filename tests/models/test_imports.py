"""A request loads only what it needs."""

import subprocess
import sys

SCRIPT = """
import sys
from agentloop import Agent, Limits, PayloadTooLargeError
from agentloop.models import OpenAIChat

model = OpenAIChat("m", base_url="http://127.0.0.1:1/v1")
try:
    Agent(model, limits=Limits(max_request_bytes=10)).run_sync("Hello.")
except PayloadTooLargeError:
    pass  # it was encoded, and never sent
print(*sys.modules)
"""


def test_a_request_loads_no_other_format():
    loaded = set(subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split())
    unused = ["anthropic", "bedrock", "gemini", "responses", "media_filter"]
    assert "agentloop._wire.chat" in loaded
    assert not loaded & {f"agentloop._wire.{x}" for x in unused}
