"""An agent in a FastAPI service, with a route for a stop button. Its model needs no key.

pip install fastapi uvicorn
uvicorn --app-dir examples fastapi_service:app
curl -iN localhost:8000/turns --json '{"prompt": "Export the orders."}'
curl -X POST localhost:8000/turns/ID/stop    # the ID is in the first response's Turn-Id header
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from agentloop import (
    Agent,
    Scheduler,
    SchedulerBusyError,
    ToolContext,
    ToolResultMessage,
    Turn,
    dump_event,
    open_scheduler,
)
from agentloop.models import Request
from agentloop.testing import Call, ScriptedModel


async def export(ctx: ToolContext, pages: int) -> str:
    """Export a report, a page at a time."""
    try:
        for page in range(pages):
            await ctx.emit("progress", {"done": page, "total": pages})
            await asyncio.sleep(1)  # it runs on the server's loop, so any asyncio client works here
        return f"Exported {pages} pages."
    finally:
        if ctx.stop_reason is not None:
            await asyncio.sleep(0.1)  # a stop waits for this, as it would for a rollback
            print(f"Export undone: {ctx.stop_reason}", flush=True)


def pretend(request: Request) -> str | Call:
    last = request.messages[-1]
    if isinstance(last, ToolResultMessage):
        return last.text
    return Call("export", {"pages": 60}) if "export" in last.text.lower() else "Ask for an export."


# For a real model, put its name here, such as "openai:MODEL".
agent = Agent(ScriptedModel(pretend, record=False), tools=[export])


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_scheduler(max_turns=100) as app.state.scheduler:
        yield


app = FastAPI(lifespan=lifespan)


async def new_turn(
    prompt: Annotated[str, Body(embed=True, pattern=r"\S")],
) -> AsyncIterator[Turn[str]]:
    """FastAPI leaves this block when the response ends, so a client that goes stops its turn."""
    scheduler: Scheduler = app.state.scheduler
    try:
        async with scheduler.open_turn(agent, prompt) as turn:
            yield turn
    except SchedulerBusyError:
        raise HTTPException(503, "Too many turns are running. Try again shortly.") from None


@app.post("/turns")
async def stream_turn(turn: Annotated[Turn[str], Depends(new_turn)]) -> StreamingResponse:
    """Stream the turn's events, one JSON object to a line."""
    lines = (dump_event(event) + "\n" async for event in turn)
    return StreamingResponse(lines, headers={"Turn-Id": turn.id}, media_type="application/x-ndjson")


@app.post("/turns/{turn_id}/stop")
async def stop_turn(turn_id: str) -> dict[str, bool]:
    """Stop a turn. Its stream ends once its tools have cleaned up."""
    return {"stopped": app.state.scheduler.stop(turn_id, "the user pressed stop")}
