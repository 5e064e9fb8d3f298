"""The research agent works in parallel and checks its sources."""

import json

import trio

from agentloop.testing import Call, ScriptedModel, Wait, open_model_server
from examples.research_agent import Report, Source, build_agent, investigate, is_quoted

SOURCES = [("a.txt", "opened in 1999"), ("a.txt", "closed\x1b[2J"), ("../b.txt", "x")]


def script(delay):
    def reply(request):
        if any(tool.name == "research" for tool in request.tools):
            if len(request.messages) == 1:
                return [Call("research", {"prompt": word}) for word in ("opened", "1999")]
            answer = " | ".join(message.text for message in request.messages[2:])
            sources = [{"path": path, "quote": quote} for path, quote in SOURCES]
            return json.dumps({"answer": answer, "sources": sources, "gaps": ["[red]Why?"]})
        if len(request.messages) == 1:
            return [Wait(delay), Call("search", {"text": request.messages[0].text})]
        return request.messages[-1].text

    return reply


async def test_researchers_work_side_by_side(tmp_path, autojump_clock, capsys):
    """Two that take a minute each take a minute, and their progress is shown."""
    (tmp_path / "a.txt").write_bytes(b"It opened\r\nin 1999.")
    report = await investigate(build_agent(ScriptedModel(script(60))), "When?", tmp_path)
    sources = [Source(*source) for source in SOURCES]
    assert report == Report("a.txt:1: It opened | a.txt:2: in 1999.", sources, ["[red]Why?"])
    assert trio.current_time() == 60
    progress = capsys.readouterr().err
    assert all(f"[{n}]   search" in progress and f"[{n}] done" in progress for n in (1, 2))


async def test_invented_sources_are_marked(tmp_path, run_example):
    """A real quotation is found across a line break."""
    (tmp_path / "a.txt").write_bytes(b"It opened\r\nin 1999.")
    async with open_model_server(script(0)) as server:
        status, out, _ = await run_example("research_agent", server, tmp_path, "When?")
        _, data, _ = await run_example("research_agent", server, tmp_path, "When?", "--json")
    assert status == 0
    assert out.splitlines()[2:] == [
        'Source a.txt: "opened in 1999"',
        'NOT FOUND in a.txt: "closed\\x1b[2J"',
        'NOT FOUND in ../b.txt: "x"',
        "Unanswered: [red]Why?",
    ]
    assert [source["found"] for source in json.loads(data)["sources"]] == [True, False, False]


async def test_text_that_looks_the_same_is_found(tmp_path):
    """Decomposed accents and no-break spaces hide nothing from a search or a quotation."""
    (tmp_path / "a.txt").write_bytes("Zoe\u0308\xa0left".encode())
    model = ScriptedModel(
        Call("research", {"prompt": "Who?"}),
        Call("search", {"text": "zoë left"}),
        "Zoë.",
        '{"answer": "Zoë.", "sources": [], "gaps": []}',
    )
    await build_agent(model).run("Who?", deps=tmp_path)
    assert model.requests[2].messages[-1].text == "a.txt:1: Zoë\xa0left"
    assert is_quoted(Source("a.txt", "Zoë left"), tmp_path)
