import json
import sys
from pathlib import Path

import pytest
import trio

from agentloop.cli import main
from agentloop.cli._mcp_config import read_mcp_config
from agentloop.testing import Call, open_model_server

SECRET = "sk-very-secret-value"
SAVED = """// mine
{"inputs": [], "servers": {
  /* a program */
  "a": {"type": "stdio", "command": "prog", "args": ["é//x,]", 1.10,], "autoApprove": [],
        "env": {"K": "${env:KEY}", "D": "${UNSET_HERE:-d}", "B": true}},
  "b": {"type": "streamable-http", "url": "http://127.0.0.1/mcp", "headers": {"A": "B ${KEY}"}},
  "c": {"disabled": true, "url": "${UNSET_HERE}"},
},}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_as_people_save_it(tmp_path, monkeypatch, encoding):
    """Comments, trailing commas, CRLF and references give the right values."""
    monkeypatch.setenv("KEY", SECRET)
    (tmp_path / "mcp.json").write_text(SAVED, encoding, newline="\r\n")
    a, b = read_mcp_config(str(tmp_path / "mcp.json"))
    assert a.options["command"] == ["prog", "é//x,]", "1.10"]
    assert a.options["env"] == {"K": SECRET, "D": "d", "B": "true"}
    assert (b.options["url"], b.options["headers"]) == (
        "http://127.0.0.1/mcp",
        {"A": f"B {SECRET}"},
    )


@pytest.mark.parametrize(
    ("server", "wanted"),
    [
        ('{\n"command": "SECRET" "args": []}', "line 2, column 35"),
        ('{"command": "C:\\SECRET\\x"}', "Double each backslash"),
        ('{"command": "x"}, "s": {"command": "SECRET"}', "'s' twice"),
        ('{"command": "x", "args": "SECRET"}', "server 's': \"args\" is not a list"),
        ('{"command": "KEY=SECRET x"}', 'Move it to "env"'),
        ('{"command": "x", "env": {"K": "SECRET${UNSET_HERE}"}}', "Export UNSET_HERE"),
        ('{"command": "x", "env": {"K": "${input:key}"}}', "only an editor"),
        ('{"type": "sse", "url": "SECRET"}', "Streamable HTTP"),
        ('{"url": "SECRET"}', "server 's'"),
        ('{"url": "http://127.0.0.1:1", "headers": {"A": "B\\u00a0SECRET"}}', "header"),
        ("```json", "Remove the ```"),
        ('{"comand": "SECRET"}', 'either "command" or "url"'),
        ('{"command": "no-such-program --key SECRET"}', "no-such-program"),
        ('{"command": "sh", "args": ["-c", "echo $0 >&2", "SECRET"]}', "did not start"),
    ],
)
def test_errors_name_the_place_and_no_secret(tmp_path, capsys, server, wanted):
    """Whether the file is wrong or its server does not start."""
    path = tmp_path / "mcp.json"
    path.write_text('{"mcpServers": {"s": ' + server.replace("SECRET", SECRET) + "}}")
    flags = ["--model", "m", "--base-url", "http://127.0.0.1:1/v1", "--mcp-config", str(path)]
    assert main(["run", *flags, "go"]) == 2
    said = capsys.readouterr().err
    assert (wanted in said, str(path) in said, SECRET in said) == (True, True, False), said


async def test_two_real_servers_with_the_same_tool(tmp_path):
    """The shared name is told apart, and the rest stay."""
    entry = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "mcp/server.py")]}
    servers = {
        "one": entry | {"includeTools": ["text", "count", "die"], "disabledTools": ["die"]},
        "2 b": entry | {"includeTools": ["text"]},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    async with open_model_server(Call("_2_b_text", {"size": 3}), "Done.") as server:
        flags = ["--model", "m", "--base-url", server.base_url, "--mcp-config", "mcp.json"]
        command = [sys.executable, "-m", "agentloop", "run", *flags, "go"]
        done = await trio.run_process(command, cwd=tmp_path, capture_stdout=True)
    assert done.stdout == b"Done.\n"
    assert [each.name for each in server.requests[0].tools] == ["one_text", "count", "_2_b_text"]
    assert server.requests[1].messages[-1].text == "xxx"
