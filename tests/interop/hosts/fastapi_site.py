"""A FastAPI app whose lifespan holds the blocks that its requests use."""

import contextlib
import os

import httpx
import service
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from agentloop.asgi import create_app


@contextlib.asynccontextmanager
async def lifespan(app):
    async with service.open_service(os.environ["HOST_FOLDER"]) as app.state.service:
        yield
    print("ended:", service.cleaned, service.left_behind(), flush=True)


app = FastAPI(lifespan=lifespan)
app.mount("/agent", create_app(service.agent, scheduler=lambda: app.state.service.scheduler))


@app.get("/everything")
async def everything(port: int):
    await service.use_everything(app.state.service, "route")
    async with httpx.AsyncClient() as client:
        return await service.post_run(client, f"http://127.0.0.1:{port}/agent/", "mounted", "nap")


@app.get("/sync")
def in_a_thread():
    return service.agent.run_sync("nap").text


@app.get("/stream")
async def stream():
    async def lines():
        async with app.state.service.scheduler.open_turn(service.agent, "hang") as turn:
            async for event in turn:
                yield type(event).__name__ + "\n"

    return StreamingResponse(lines())


@app.get("/background")
async def background():
    handle = await app.state.service.scheduler.start_turn(service.agent, "hang")
    async with app.state.service.scheduler.follow(handle.id) as events:
        await service.until_hanging(events)


@app.get("/cleaned")
async def cleaned():
    return service.cleaned
