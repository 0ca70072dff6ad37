"""Runs a batch job, or what is left of it."""

import logging
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, closing
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import anyio.to_thread
import msgspec

from ...engine.tickets import Ticket
from ...errors import InvalidConfig, InvalidRequest
from ...kernels.native.library import usable_variants
from ...params import Request, SamplingParams
from ...progress import ProgressBar
from ...results import BatchSummary, Completion
from ..bulk import CompletionStream
from ..feed import Feed
from ..http.errors import error_body
from ..session import Session
from .identity import check_same, describe_job, encoding_of
from .rows import Input, Row, Source
from .store import Store

if TYPE_CHECKING:
    from ...engine.loading import Loaded

_Result = TypeVar("_Result")
logger = logging.getLogger("headrace")
_OTHER_FORMATS = (".parquet", ".pq", ".arrow", ".feather", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".bz2", ".xz")
_EXTRAS = ("reasoning", "tool_calls", "parsed", "parse_error", "logprobs", "prompt_logprobs", "top_logprobs")


class BatchRun:
    def __init__(
        self, source: Source, output: str | os.PathLike[str], params: SamplingParams, retry_errors: bool, progress: bool
    ) -> None:
        self.source = source
        self.store = Store(Path(output))
        self.params = params
        self.retry_errors = retry_errors
        self.progress = progress
        self._input: Input | None = None
        if source.path.resolve() in (self.store.output.resolve(), self.store.job_path.resolve()):
            raise InvalidConfig(f"{output} would overwrite the input. Choose another output.")

    def engine_options(self, model: str) -> dict[str, Any]:
        """What an engine needs in order to go on as the job began, as far as this machine allows."""
        job = self.store.saved_job()
        if not job or job["model"] != model:
            return {}
        variant = job["numerics"].get("cpu_variant")
        return {"revision": job["revision"], "cpu_variant": variant if variant in usable_variants() else None}

    def read_input(self) -> Input:
        self._input = self._input or Input(self.source, encoding_of(self.store.saved_job(), self.source))
        return self._input

    def _open(self, loaded: "Loaded") -> tuple[Input, dict[str, Any], bytearray]:
        rows = self.read_input()
        if not self.store.saved_job():
            _check_name(self.store.output)
        self.store.lock()
        if saved := self.store.saved_job():
            check_same(saved, rows, loaded, self.params, self.store)
        job = saved or describe_job(rows, loaded, self.params)
        if not saved:
            self.store.save_job(job)
        if rows.skipped:
            logger.warning(
                "%s: skipped %d lines above the header on line %d.",
                self.source.path,
                rows.skipped,
                rows.header.record.number,
            )
        return rows, job, self.store.open(rows.count, self.retry_errors)

    async def run(self, session: Session) -> BatchSummary:
        files = threading.Lock()  # a cancelled call's thread goes on, and must end before the files are closed
        closed = False

        def guarded(function: Callable[..., _Result], *arguments: Any) -> _Result:
            with files:
                if closed:
                    raise InvalidConfig("The job was cancelled.")
                return function(*arguments)

        def close() -> None:
            nonlocal closed
            with files:
                closed = True
                self.store.close()

        async def aside(function: Callable[..., _Result], *arguments: Any) -> _Result:
            if session.blocking:
                return function(*arguments)
            return await anyio.to_thread.run_sync(guarded, function, *arguments)

        try:
            return await self._answer(session, aside)
        finally:
            if session.blocking or not files.locked():
                close()
            else:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(close)

    async def _answer(self, session: Session, aside: Callable[..., Awaitable[Any]]) -> BatchSummary:
        async def read_aside(requests: Iterator[Request]) -> AsyncIterator[Request]:
            while some := await aside(lambda: list(islice(requests, 16))):
                for request in some:
                    yield request

        started = time.monotonic()
        tokens = 0
        store = self.store
        loaded = await session.loaded()
        with ExitStack() as resources:
            rows, job, done = await aside(self._open, loaded)
            resumed, now = store.rows, datetime.fromisoformat(job["date"])
            bar = resources.enter_context(closing(ProgressBar("Rows", rows.count, resumed))) if self.progress else None

            def amend(ticket: Ticket) -> None:
                row = ticket.request.metadata
                ticket.index = row.index
                ticket.now = now
                ticket.max_context = job["max_context"]
                if row.problem:
                    raise InvalidRequest(row.problem)

            def save(result: Completion) -> None:
                row = _openai_row(result, loaded, now) if rows.openai else _plain_row(result)
                store.append(_with_columns(row, result.metadata))

            feed = Feed(session, self.params.model_copy(update={"seed": job["seed"]}), None, amend)
            requests = (row.request() for row in rows.rows(done))
            async with CompletionStream(feed, requests if session.blocking else read_aside(requests)) as results:
                async for result in results:
                    await aside(save, result)
                    tokens += result.usage.completion_tokens
                    if bar:
                        bar.advance(tokens=result.usage.completion_tokens)
            await aside(store.sync)
        seconds = time.monotonic() - started
        return BatchSummary(
            rows=store.rows,
            resumed=resumed,
            generated_tokens=tokens,
            seconds=seconds,
            skipped=rows.skipped,
            **store.tally,
        )


def _check_name(output: Path) -> None:
    if output.suffix.lower() in _OTHER_FORMATS:
        raise InvalidConfig(f"The output is JSON Lines, which {output.name} would not say. End its name in .jsonl.")
    if output.suffix.lower() in (".csv", ".tsv"):
        logger.warning("%s will be JSON Lines, whatever its name.", output)


def _error_text(result: Completion) -> str | None:
    return f"line {result.metadata.line}: {result.error}" if result.error else None


def _plain_row(result: Completion) -> dict[str, Any]:
    plain = msgspec.structs.replace(result, metadata=None).to_dict()
    usual = {name: plain[name] for name in ("index", "id", "text", "finish_reason", "usage")}
    return (
        usual
        | {"error": _error_text(result)}
        | {name: plain[name] for name in _EXTRAS if plain[name] not in (None, [])}
    )


def _openai_row(result: Completion, loaded: "Loaded", now: datetime) -> dict[str, Any]:
    row = {
        "index": result.index,
        "id": f"batch_req_{result.index}",
        "custom_id": result.id,
        "response": None,
        "error": None,
    }
    if result.error:
        return row | {"error": {"code": error_body(result.error)[1]["error"]["code"], "message": _error_text(result)}}
    call = result.metadata.call
    call.answer_as(loaded.plan.model, loaded.preparer.encoder.tokenizer, str(result.index), int(now.timestamp()))
    return row | {
        "response": {"status_code": 200, "request_id": f"req_{result.index}", "body": call.response([result])}
    }


def _with_columns(output: dict[str, Any], row: Row) -> dict[str, Any]:
    for name, value in row.columns.items():
        while name in output or name in _EXTRAS:
            name = f"input_{name}"
        output[name] = value
    return output
