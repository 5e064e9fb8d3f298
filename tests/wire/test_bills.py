"""Usage and cost are what the provider bills."""

import json

import genai_prices
import httpx
import pytest
from botocore.eventstream import EventStreamBuffer

from agentloop import Agent, Limits, StepFinished
from agentloop.models import Anthropic, Price, Vertex
from agentloop.testing import Cassette
from tests.wire.converse import delta, frames
from tests.wire.harness import SSE, cases, chunk, play, sse

SONNET = "claude-sonnet-4-6"
COUNTS = {"input_tokens": 1000, "output_tokens": 100}
ADVICE = {"type": "advisor_message", "model": "claude-opus-4-7", **COUNTS}


def listed(provider, name, context=None, **counts):
    usage = genai_prices.Usage(**COUNTS | counts)
    found = genai_prices.calc_price(usage, name, provider_id=provider, price_context=context)
    return float(found.total_price)


def claude(*blocks, **usage):
    message = {"content": [*blocks, {"type": "text", "text": "Hi."}], "stop_reason": "end_turn"}
    return sse({"type": "message_start", "message": {**message, "usage": COUNTS | usage}})


def chat(tier=None, **usage):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, **usage}
    return sse(chunk("stop", content="Hi."), {"choices": [], "usage": usage, "service_tier": tier})


def responses(*items, **more):
    text = {"type": "message", "content": [{"type": "output_text", "text": "Hi."}]}
    response = {"output": [*items, text], "usage": COUNTS, **more}
    return sse({"type": "response.completed", "response": response})


def gemini(queries=(), **usage):
    candidate = {"content": {"parts": [{"text": "Hi."}]}, "finishReason": "STOP"}
    candidate["groundingMetadata"] = {"webSearchQueries": queries}
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, **usage}
    return sse({"candidates": [candidate], "usageMetadata": usage})


def search(action):
    return {"type": "web_search_call", "id": action, "action": {"type": action}}


async def usage_of(format, name, body, **options):
    played = await play([body], format=format, name=name, options=options)
    assert played.result.status == "completed"
    return played.result.usage


HOUR = {"cache_creation_input_tokens": 500, "cache_creation": {"ephemeral_1h_input_tokens": 500}}
FLEX, PRIORITY = {"service_tier": "flex"}, {"service_tier": "priority"}
AUDIO = [{"modality": "AUDIO", "tokenCount": 800}]
CITED = sse({**chunk(content="So. "), "citations": ["https://a.example/"]})

EXACT = [
    ("chat", "gpt-5.4", CITED + chat(cost=0.5), 0.5),
    ("anthropic", SONNET, claude(**HOUR), 0.0075),
    ("anthropic", SONNET, claude(server_tool_use={"web_search_requests": 2}), 0.0245),
    ("anthropic", SONNET, claude(iterations=[{"type": "compaction", **COUNTS}]), 0.009),
    ("anthropic", SONNET, claude(iterations=[{"type": "message", **COUNTS}, ADVICE]), 0.012),
    ("chat", "gpt-5.4", chat("flex"), listed("openai", "gpt-5.4", FLEX)),
    (
        "chat",
        "gpt-5.4",
        chat(prompt_tokens=400_000),
        listed("openai", "gpt-5.4", input_tokens=400_000),
    ),
    (
        "chat",
        "gpt-audio",
        chat(prompt_tokens_details={"audio_tokens": 800}),
        listed("openai", "gpt-audio", input_audio_tokens=800),
    ),
    ("chat", "unlisted", chat(cost=0), 0),
    ("chat", "gpt-5.4", chat(cost=0.5), 0.5),
    (
        "chat",
        "unlisted",
        chat(cost=0.1, is_byok=True, cost_details={"upstream_inference_cost": 2}),
        2.1,
    ),
    ("chat", "unlisted", chat(cost={"total_cost": 0.3}), 0.3),
    ("chat", "unlisted", chat(cost_in_usd_ticks=10**9), 0.1),
    ("chat", "gpt-5.4", chat(cost=-1), listed("openai", "gpt-5.4")),
    ("responses", "gpt-5.4", responses(**PRIORITY), listed("openai", "gpt-5.4", PRIORITY)),
    (
        "responses",
        "gpt-5.4",
        responses(search("search"), search("open_page")),
        listed("openai", "gpt-5.4", web_searches=1),
    ),
    (
        "gemini",
        "gemini-2.5-flash",
        gemini(["a", "b"]),
        listed("google", "gemini-2.5-flash", web_searches=1),
    ),
    (
        "gemini",
        "gemini-3-flash-preview",
        gemini(["a", "b"]),
        listed("google", "gemini-3-flash-preview", web_searches=2),
    ),
    (
        "gemini",
        "gemini-3-flash-preview",
        gemini(promptTokensDetails=AUDIO, cachedContentTokenCount=100),
        listed(
            "google",
            "gemini-3-flash-preview",
            input_audio_tokens=800,
            cache_read_tokens=100,
            cache_audio_read_tokens=0,
        ),
    ),
]
RAN_CODE = {"type": "server_tool_use", "id": "s", "name": "bash_code_execution", "input": {}}
ESTIMATED = [
    ("anthropic", SONNET, claude(RAN_CODE)),
    ("anthropic", SONNET, claude(inference_geo="us")),
    ("anthropic", SONNET, claude(iterations=[ADVICE | {"model": "unlisted"}])),
    ("anthropic", SONNET, claude(iterations=[ADVICE | {"type": "fallback_message"}])),
    ("chat", "gpt-5.4", chat("scale")),
    ("chat", "gpt-5.4", sse(chunk(executed_tools=[{"index": 0, "type": "search"}])) + chat()),
    ("chat", "gpt-5.4", CITED + chat()),
    ("responses", "gpt-5.4", responses({"type": "shell_call_output", "id": "s"})),
    ("gemini", "gemini-3-flash-preview", gemini(["a"]).replace(b"webSearch", b"imageSearch")),
    ("chat", "gpt-4o-search-preview", chat()),
    ("chat", "gpt-audio", chat(prompt_tokens_details={"audio_tokens": 5000})),
    ("responses", "gpt-5.4", responses({"type": "code_interpreter_call", "id": "c"})),
    ("responses", "gpt-5.4", responses({"type": "image_generation_call", "id": "i"})),
]


@pytest.mark.parametrize(("format", "name", "body", "cost"), EXACT, ids=range(len(EXACT)))
async def test_the_cost_is_known_without_a_budget(format, name, body, cost):
    usage = await usage_of(format, name, body)
    assert (usage.cost, usage.is_estimate) == (pytest.approx(cost), False)


@pytest.mark.parametrize(("format", "name", "body"), ESTIMATED, ids=range(len(ESTIMATED)))
async def test_a_missing_rate_makes_an_estimate(format, name, body):
    usage = await usage_of(format, name, body)
    assert usage.cost > 0
    assert usage.is_estimate


async def test_a_price_wins_over_the_list_and_knows_no_fees():
    price, searched = Price(input=1, output=10), claude(server_tool_use={"web_search_requests": 2})
    for body, is_estimate in ((claude(), False), (searched, True)):
        usage = await usage_of("anthropic", SONNET, body, price=price)
        assert (usage.cost, usage.is_estimate) == (pytest.approx(0.002), is_estimate)
    assert (await usage_of("anthropic", "unlisted", claude())).cost is None


@pytest.mark.parametrize("tier", ["default", "priority"])
async def test_bedrock_bills_an_hour_of_cache(tier):
    usage = {"inputTokens": 500, "outputTokens": 100, "cacheWriteInputTokens": 500}
    usage["cacheDetails"] = [{"ttl": "1h", "inputTokens": 500}]
    body = frames(
        delta(text="Hi."),
        {"messageStop": {"stopReason": "end_turn"}},
        {"metadata": {"usage": usage, "serviceTier": {"type": tier}}},
    )
    name, kind = f"global.anthropic.{SONNET}", "application/vnd.amazon.eventstream"
    usage = (await play([body], format="bedrock", name=name, content_type=kind)).result.usage
    assert (usage.cost, usage.is_estimate) == (pytest.approx(0.006), tier != "default")


@pytest.mark.parametrize("is_grounded", [False, True])
async def test_novas_search_has_no_listed_fee(is_grounded):
    source = delta(citation={"location": {"web": {"url": "https://a.example/"}}})
    body = frames(
        delta(text="Hi."),
        *[source] * is_grounded,
        {"messageStop": {"stopReason": "end_turn"}},
        {"metadata": {"usage": {"inputTokens": 1000, "outputTokens": 100}}},
    )
    name, kind = "us.amazon.nova-premier-v1:0", "application/vnd.amazon.eventstream"
    usage = (await play([body], format="bedrock", name=name, content_type=kind)).result.usage
    assert (usage.cost, usage.is_estimate) == (pytest.approx(listed("aws", name)), is_grounded)


@pytest.mark.parametrize("location", ["global", "us-east5"])
async def test_a_vertex_region_has_no_listed_rate(location):
    answer = httpx.Response(200, headers={"content-type": SSE}, content=claude())
    async with httpx.AsyncClient(transport=httpx.MockTransport(lambda _: answer)) as client:
        access = {"base_url": "http://127.0.0.1:1", "api_key": "key-for-tests", "client": client}
        model = Vertex(SONNET, project="my-project", location=location, **access)
        usage = (await Agent(model).run("Hi.")).usage
    assert (usage.cost, usage.is_estimate) == (pytest.approx(0.0045), location != "global")


async def test_a_cassette_keeps_the_bill(tmp_path):
    body = claude(iterations=[ADVICE], **HOUR)
    answer = httpx.Response(200, headers={"content-type": SSE}, content=body)
    async with httpx.AsyncClient(transport=httpx.MockTransport(lambda _: answer)) as client:
        model = Anthropic(
            SONNET, base_url="http://127.0.0.1:1", api_key="key-for-tests", client=client
        )
        recorded = await Agent(Cassette(tmp_path / "c.json", model)).run("Hi.")
    played = await Agent(Cassette(tmp_path / "c.json"), limits=Limits(max_cost=1)).run("Hi.")
    assert recorded.usage.cost == played.usage.cost == pytest.approx(0.015)


def told_in(row):
    """The model, usage and tier that a recording ends with, and its events."""
    lines = row["body"].decode().splitlines()
    events = [json.loads(line[5:]) for line in lines if line.startswith(("data: {", "data:{"))]
    told = {"usage": {}, "usageMetadata": {}}
    for event in events:
        inner = event.get("response") or event.get("message") or event
        for key, value in inner.items() if isinstance(inner, dict) else ():
            if value and key == "usage":
                told[key] |= {name: each for name, each in value.items() if each is not None}
            elif value:
                told[key] = value
    return told, events


@pytest.mark.parametrize("row", cases("recorded"))
async def test_recordings_agree_with_genai_prices(row):
    told, events = told_in(row)
    format, raw = row["format"], told["usage"] or told["usageMetadata"]
    if row["error"] or not raw:
        pytest.skip("It has no final usage.")
    provider = {"anthropic": "anthropic", "gemini": "google"}.get(format, "openai")
    flavor = format if provider == "openai" else "default"
    name = told.pop("model", None) or told.pop("modelVersion", "m")
    snapshot = genai_prices.data_snapshot.get_snapshot()
    extract = snapshot.find_provider(None, provider, None).extract_usage
    apart = [each for each in raw.get("iterations", ()) if each["type"] != "message"]
    parts = [(name, told), *((each.get("model", name), {"usage": each}) for each in apart)]
    parts = [(model, extract(each, api_flavor=flavor)[1]) for model, each in parts]

    played = await play([row["body"]], format=format, name=name, limits=Limits(max_steps=1))
    steps = [event.usage for event in played.events if isinstance(event, StepFinished)]
    usage = steps[0] if steps else played.result.usage
    theirs = {
        count: sum(getattr(each, count) or 0 for _, each in parts)
        for count in ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
    }
    if raw.get("total_tokens", 0) > theirs["input_tokens"] + theirs["output_tokens"]:
        assert usage.total_tokens == raw["total_tokens"]  # which OpenAI's rules do not explain
    else:
        assert {count: getattr(usage, count) for count in theirs} == theirs

    if "cost" in raw or "cost_in_usd_ticks" in raw:
        assert usage.cost == pytest.approx(raw.get("cost", raw.get("cost_in_usd_ticks", 0) / 1e10))
        return
    tier = told.get("service_tier") or raw.get("serviceTier") or raw.get("trafficType", "")
    context = {"service_tier": tier.removeprefix("ON_DEMAND_").lower()}
    # genai-prices has rates for these calls, but does not count them.
    items = [(e["type"], e.get("action", {}).get("type")) for e in told.get("output", ())]
    queries = {
        query
        for event in events
        for candidate in event.get("candidates", ())
        for query in candidate.get("groundingMetadata", {}).get("webSearchQueries", ())
        if query  # Google does not bill an empty one
    }
    fees = genai_prices.Usage(
        web_searches=items.count(("web_search_call", "search"))
        + items.count(("web_search_call", None))
        + (bool(queries) if "gemini-2" in name else len(queries)),
        storage_searches=items.count(("file_search_call", None)),
    )
    parts[0] = name, parts[0][1] + fees
    try:
        cost = sum(
            genai_prices.calc_price(
                each, model.removeprefix("models/"), provider_id=provider, price_context=context
            ).total_price
            for model, each in parts
        )
    except LookupError:
        cost = 0
    assert usage.cost == (pytest.approx(float(cost)) if cost else None)


@pytest.mark.parametrize("row", cases("bedrock"))
async def test_bedrocks_recordings_agree_with_genai_prices(row):
    events = EventStreamBuffer()
    events.add_data(row["body"])
    told = [json.loads(e.payload) for e in events if e.headers.get(":event-type") == "metadata"]
    if row["error"] or not told:
        pytest.skip("It has no final usage.")
    aws = genai_prices.data_snapshot.get_snapshot().find_provider(None, "aws", None)
    name, kind = f"us.anthropic.{SONNET}", "application/vnd.amazon.eventstream"
    theirs = aws.extract_usage(told[-1])[1]
    played = await play(
        [row["body"]], format="bedrock", name=name, content_type=kind, limits=Limits(max_steps=1)
    )
    usage = next(event.usage for event in played.events if isinstance(event, StepFinished))
    assert (usage.input_tokens, usage.output_tokens) == (theirs.input_tokens, theirs.output_tokens)
    cost = genai_prices.calc_price(theirs, name, provider_id="aws").total_price
    assert usage.cost == pytest.approx(float(cost))
