"""A small agent service for several users, on FastAPI.

Run it with `API_KEYS='{"ada": "key-1", "bo": "key-2"}' uvicorn --app-dir examples --factory agent_service:create_app`.
POST {"text": ...} to /ask or /plan with the header `x-api-key`. OpenAI's and Anthropic's APIs are under /llm.
"""

import json
import os
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel
from starlette.background import BackgroundTask

import headrace

SYSTEM = {"role": "system", "content": "You keep notes for the user. Use the tools, and then answer briefly."}
MOST_TURNS = 4
STATUSES = {headrace.InvalidRequest: 400, headrace.EngineOverloaded: 429, headrace.EngineClosed: 503}
Text = Annotated[str, Body(embed=True)]


class Plan(BaseModel):
    title: str
    steps: list[str]


async def run_tool(call: headrace.ToolCall, tools: list[Callable[..., Any]]) -> dict[str, Any]:
    try:
        return await call.invoke(tools)
    except headrace.InvalidRequest as error:  # the mistake is the model's, which may try again
        return {"role": "tool", "tool_call_id": call.id, "content": str(error)}


async def lines_of(stream: headrace.TokenStream[Plan]) -> AsyncIterator[str]:
    async for value in stream.partials():
        yield json.dumps(value) + "\n"
    if problem := stream.completion.parse_error:
        yield json.dumps({"error": problem}) + "\n"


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

    @app.exception_handler(headrace.HeadraceError)
    async def refuse(request: Request, error: Exception) -> JSONResponse:
        status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)
        return JSONResponse({"detail": str(error)}, status)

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
            if reply.finish_reason == "length":
                break
            if not reply.tool_calls:
                return {"answer": reply.text}
            messages += [reply.message, *[await run_tool(call, tools) for call in reply.tool_calls]]
        raise HTTPException(502, "The agent did not finish.")

    @app.post("/plan")
    async def plan(text: Text, user: Annotated[str, Depends(user_of)]) -> StreamingResponse:
        """Streams the plan as it grows, one JSON value a line. If it is cut off, the last line has an error."""
        # Unlike stream(), submit() validates at once, while an error status can still be sent.
        stream = await engine.submit([{"role": "user", "content": text}], schema=Plan, tenant=user, max_tokens=512)
        # The background task also runs if the client disconnects, which aborts the request.
        closing = BackgroundTask(stream.aclose)
        return StreamingResponse(lines_of(stream), media_type="application/jsonl", background=closing)

    return app
