"""Each feature in each library that has it, and the checks that all did the same work.

A library's module has `features(url, n, folder)`. For each feature, that gives a function that
builds the agent, and perhaps the model's calls. Its `HOSTS` stream a turn and give what it left.
"""

import asyncio
import collections
import json

INSTRUCTIONS = "Work with care."
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
# The budget of a request and of a result. agentloop counts three to a token, and the peers four.
HISTORY_BYTES, RESULT_BYTES = 9000, 600
counts = collections.Counter()


def output(n):
    return f"Result {n}.\n" + "One line of what the tool has found.\n" * 38


async def work(n: int) -> str:
    """Do some work."""
    counts["calls"] += 1
    return output(n)


async def raw(**arguments):
    return await work(**arguments)


def note(what):
    counts[what] += 1
    return True


def catalogue(n):
    def make(name):
        async def each(n: int) -> str:
            return await work(n)

        each.__name__ = each.__qualname__ = name
        each.__doc__ = f"Read the records of {name}."
        return each

    return [make(f"topic{i}") for i in range(n * 10)]


def program(n, call="work(n=n)"):
    return {"code": f"for n in range({n}):\n    await {call}"}


def gathering(n):
    return {"code": f"import asyncio\n_ = await asyncio.gather(*[work(n=n) for n in range({n})])"}


def write_skills(n, folder):
    for i in range(n):
        (folder / f"s{i}").mkdir()
        text = f"---\nname: s{i}\ndescription: Use it.\n---\nRule {i}.\n"
        (folder / f"s{i}/SKILL.md").write_text(text)


def play(feature, n, calls):
    """The model's replies: one for each call, then the answer."""

    replies, answer = [], [{"content": "Done."}]
    if feature == "citations":
        calls, answer = [], [{"content": "Done."}] * n
        for i in range(n):
            cited = {"url": f"https://a.example/{i}/", "title": "A"}
            cited |= {"start_index": i * 5, "end_index": i * 5 + 4}
            answer[i] = answer[i] | {
                "annotations": [{"type": "url_citation", "url_citation": cited}]
            }
    elif not calls:
        calls = [("work", {"n": i}) for i in range(n)]
    for i, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call_{i}", "type": "function", "function": function}
        replies.append([{"tool_calls": [call]}])
    return [*replies, answer]


def check(feature, n, request, left):
    """`request` is the last that the model got, and `left` what the turn gave its caller."""

    def holds(text, form):
        return all(form.format(i) in text for i in range(n))

    expected = {"calls": {"citations": 0, "skills": 0, "tool search": 1}.get(feature, n)}
    expected |= {"approval": {"asked": n}, "turn hooks": {"hooks": n}}.get(feature, {})
    assert counts == collections.Counter(expected), counts
    assert "Done." in left, left[-500:]
    match feature:
        case "citations":
            is_right = holds(left, "https://a.example/{}/")
        case "skills":
            is_right = holds(request, "Rule {}.")
        case "tool search":
            is_right = "Result 0." in request and request.count("Read the records") < 30
        case "code mode" | "gathered code":
            is_right = "Result 0." not in request
        case "trimming" | "summaries":
            is_right = f"Result {n - 1}." in request and len(request) < HISTORY_BYTES * 1.6
            is_right &= ("The gist." in request) == (feature == "summaries")
        case "shortened results":
            is_right = holds(request, "Result {}.") and request.count("One line") < n * 20
        case _:
            is_right = holds(request, "Result {}.") and request.count("One line") >= n * 38
            is_right &= feature != "toolset" or INSTRUCTIONS in request
    assert is_right, f"{len(request)} bytes: {request[:600]} ... {request[-600:]}"


def on_asyncio(turn):
    """A peer's `HOSTS`. One loop serves every run, as a peer's client belongs to its loop."""
    loop = asyncio.new_event_loop()

    def run(agent, timed):
        with timed():
            return loop.run_until_complete(turn(agent))

    return {"asyncio": run}
