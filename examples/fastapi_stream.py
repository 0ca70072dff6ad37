"""Streams a reply from a FastAPI route.

Run it with `uvicorn --app-dir examples fastapi_stream:app`, and POST {"text": ...} to /ask.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

from headrace import AsyncEngine, EngineOverloaded, InvalidRequest


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, AsyncEngine]]:
    async with AsyncEngine("HuggingFaceTB/SmolLM2-135M-Instruct", max_queued=256, when_full="reject") as engine:
        yield {"engine": engine}
        await engine.drain(timeout=30)


app = FastAPI(lifespan=lifespan)


@app.post("/ask")
async def ask(request: Request, text: Annotated[str, Body(embed=True)]) -> StreamingResponse:
    try:
        # Unlike stream(), submit() validates at once, while an error status can still be sent.
        stream = await request.state.engine.submit([{"role": "user", "content": text}], min_tokens=8, max_tokens=512)
    except InvalidRequest as error:
        raise HTTPException(400, str(error)) from error
    except EngineOverloaded as error:
        raise HTTPException(429, str(error)) from error
    # The background task also runs if the client disconnects, which aborts the request.
    pieces = (token.text async for token in stream)
    return StreamingResponse(pieces, media_type="text/plain", background=BackgroundTask(stream.aclose))
