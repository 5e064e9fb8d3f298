import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from agentloop import Agent
from agentloop.cli import main
from agentloop.cli._mcp_config import read_mcp_config
from agentloop.testing import Call, ScriptedModel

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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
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
        ('{"command": "x", "args": ["a", "SECRET\\u0000"]}', '"args[1]" has a NUL'),
        ('{"command": "x", "env": {"K": "SECRET\\ud800"}}', '"env" has a NUL or half'),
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


def test_two_real_servers_with_the_same_tool(tmp_path, monkeypatch, capsys):
    """The shared name is told apart, the rest stay, and each unusable entry is skipped aloud."""
    entry = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "mcp/server.py")]}
    servers = {
        "one": entry | {"includeTools": ["text", "count", "die"], "disabledTools": ["die"]},
        "old": {"type": "sse", "url": "http://127.0.0.1:1/sse"},
        "unset": {"command": "${UNSET_HERE}"},
        "absent": {"command": "no-such-program"},
        "dies": {"command": "false"},
        "2 b": entry | {"includeTools": ["text"]},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    model = ScriptedModel(Call("_2_b_text", {"size": 3}), "Done.")
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(agent=Agent(model)))
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert main(["run", "mine:agent", "--mcp-config", str(tmp_path / "mcp.json"), "go"]) == 0
    out, err = capsys.readouterr()
    assert out == "Done.\n"
    assert re.findall(r"Skipped .*?, server '(\w+)'", err) == ["old", "unset", "absent", "dies"]
    assert [each.name for each in model.requests[0].tools] == ["one_text", "count", "_2_b_text"]
    assert model.requests[1].messages[-1].text == "xxx"


def test_instructions_and_new_tools_reach_the_model(tmp_path, monkeypatch):
    """A new tool whose name is taken gets its server's in front."""
    script = Path(__file__).parents[1] / "mcp/changing_server.py"
    servers = {"s": {"command": sys.executable, "args": [str(script)]}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))

    def mine() -> str:
        return "mine"

    model = ScriptedModel(Call("grow", {"name": "mine"}), Call("s_mine", {}), "Done.")
    agent = Agent(model, tools=[mine])
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(agent=agent))
    monkeypatch.setattr(sys, "path", sys.path[:])
    assert main(["run", "mine:agent", "--mcp-config", str(tmp_path / "mcp.json"), "go"]) == 0
    assert "Grow first." in model.requests[0].instructions
    assert [each.name for each in model.requests[1].tools] == ["mine", "grow", "s_mine"]
    assert model.requests[2].messages[-1].text == "new"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere arguments are always Unicode")
def test_an_ascii_locale_is_named_as_the_cause(tmp_path):
    """The file is right, so the remedy is not to change it."""
    (tmp_path / "mcp.json").write_text('{"servers": {"s": {"command": "x", "args": ["\\u00e9"]}}}')
    flags = ["--model", "m", "--base-url", "http://127.0.0.1:1/v1", "--mcp-config", "mcp.json"]
    command = [sys.executable, "-m", "agentloop", "run", *flags, "go"]
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 2
    assert ('"args[0]"' in done.stderr, "PYTHONUTF8=1" in done.stderr) == (True, True)


def options_of(tmp_path, server):
    (tmp_path / ".vscode").mkdir()
    inputs = [{"id": "region", "default": "eu"}]
    path = tmp_path / ".vscode/mcp.json"
    path.write_text(json.dumps({"inputs": inputs, "servers": {"s": server}}))
    return read_mcp_config(str(path))[0].options


def test_the_references_of_each_editor(tmp_path, monkeypatch):
    """Each gives its value, and a form that belongs to the program reaches it unchanged."""
    monkeypatch.setenv("KEY", "${k}")
    monkeypatch.setenv("INPUT_API_KEY", "typed")
    (tmp_path / "token").write_text("filed\n")
    wanted = {
        "${UNSET_HERE:-${KEY}}/${env:KEY}": "${k}/${k}",
        '${UNSET_HERE:-{"a":{}}}': '{"a":{}}',
        "${workspaceFolder}${/}${workspaceFolderBasename}": f"{tmp_path}/{tmp_path.name}",
        "${CLAUDE_PROJECT_DIR}": str(tmp_path),
        "${input:api-key} ${input:region}": "typed eu",
        "${file:${workspaceFolder}/token}": "filed",
        "Authorization:${OWN}": "Authorization:own",
        "${row.id} $KEY ${": "${row.id} $KEY ${",
    }
    monkeypatch.delenv("CLAUDE_PROJECT_DIR", raising=False)
    server = {"command": "x", "args": list(wanted), "env": {"OWN": "own"}, "callTimeout": 1.5}
    options = options_of(tmp_path, server)
    assert (options["command"][1:], options["call_timeout"]) == (list(wanted.values()), 1.5)


@pytest.mark.parametrize(
    ("script", "printed"),
    [
        ("f=a.txt; echo ${f%.txt} ${#f} ${f} ${f:-no} ${1:-none}", "a 5 a.txt a.txt none"),
        ("for KEY in 1; do echo ${KEY}; done", "1"),
        ('echo "${KEY}" "${KEY#a}" ${OWN} ${UNSET_HERE:-d}', 'a"$b "$b own d'),
        ("echo '${KEY}' '${OWN}' ${input:region}", 'a"$b own eu'),
    ],
)
def test_a_script_keeps_its_own_references(tmp_path, monkeypatch, script, printed):
    """A real shell prints what the file's author meant."""
    monkeypatch.setenv("KEY", 'a"$b')
    options = options_of(tmp_path, {"command": "sh", "args": ["-c", script], "env": {"OWN": "own"}})
    env = {"PATH": os.environ["PATH"], **options["env"]}
    assert subprocess.check_output(options["command"], env=env, text=True).strip() == printed


def test_nan_is_read_as_written(tmp_path):
    """It differs from itself, which must not pass for a key that is there twice."""
    (tmp_path / "mcp.json").write_text('{"servers": {"s": {"command": "x", "env": {"A": NaN}}}}')
    [server] = read_mcp_config(str(tmp_path / "mcp.json"))
    assert server.options["env"] == {"A": "NaN"}
