"""A small agent service for several users, on FastAPI.

Run it with `API_KEYS='{"ada": "key-1", "bo": "key-2"}' uvicorn --app-dir examples --factory agent_service:create_app`.
POST {"text": ...} to /ask or /plan with the header `x-api-key`. OpenAI's and Anthropic's APIs are under /llm.
"""

import json
import os
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel
from starlette.background import BackgroundTask

import headrace

SYSTEM = {"role": "system", "content": "You keep notes for the user. Use the tools, and then answer briefly."}
MOST_TURNS = 4
Text = Annotated[str, Body(embed=True)]


class Plan(BaseModel):
    title: str
    steps: list[str]


def create_app(engine: headrace.AsyncEngine | None = None, keys: dict[str, str] | None = None) -> FastAPI:
    # The disk cache keeps each user's prompts across restarts of the service.
    engine = engine or headrace.AsyncEngine(
        "HuggingFaceTB/SmolLM2-135M-Instruct", disk_cache="~/.cache/agent-service", max_queued=256, when_full="reject"
    )
    keys = keys or json.loads(os.environ["API_KEYS"])
    notes: defaultdict[str, list[str]] = defaultdict(list)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with engine:
            yield
            await engine.drain(timeout=30)

    app = FastAPI(lifespan=lifespan)
    app.mount("/llm", headrace.asgi_app({"assistant": engine}, api_key=keys))

    def user_of(x_api_key: Annotated[str, Header()] = "") -> str:
        for user, key in keys.items():
            if secrets.compare_digest(key.encode(), x_api_key.encode()):
                return user
        raise HTTPException(401, "The API key is missing or wrong.")

    @app.exception_handler(headrace.InvalidRequest)
    @app.exception_handler(headrace.EngineOverloaded)
    async def refuse(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, 429 if isinstance(error, headrace.EngineOverloaded) else 400)

    @app.post("/ask")
    async def ask(text: Text, user: Annotated[str, Depends(user_of)]) -> dict[str, str]:
        def remember(note: str) -> str:
            """Saves a note."""
            notes[user].append(note)
            return "Saved."

        def recall() -> list[str]:
            """Lists the saved notes."""
            return notes[user]

        tools = [remember, recall]
        messages: list[dict[str, Any]] = [SYSTEM, {"role": "user", "content": text}]
        for _ in range(MOST_TURNS):
            # As a tenant, a user gets a fair share of the engine, and never another user's cached prompts.
            reply = await engine.generate(messages, tools=tools, tenant=user, max_tokens=512)
            if not reply.tool_calls:
                return {"answer": reply.text}
            messages += [reply.message, *[await call.invoke(tools) for call in reply.tool_calls]]
        raise HTTPException(502, "The agent did not finish.")

    @app.post("/plan")
    async def plan(text: Text, user: Annotated[str, Depends(user_of)]) -> StreamingResponse:
        """Streams the plan as it grows, one JSON value a line."""
        # Unlike stream(), submit() validates at once, while an error status can still be sent.
        stream = await engine.submit([{"role": "user", "content": text}], schema=Plan, tenant=user, max_tokens=512)
        lines = (json.dumps(value) + "\n" async for value in stream.partials())
        # The background task also runs if the client disconnects, which aborts the request.
        return StreamingResponse(lines, media_type="application/jsonl", background=BackgroundTask(stream.aclose))

    return app
