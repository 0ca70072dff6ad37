"""Runs a batch job, or what is left of it."""

import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, closing
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import anyio.to_thread
import msgspec

from ...engine.prompts.output_shapes import json_schema
from ...engine.prompts.tools import tool_schemas
from ...engine.tickets import Ticket
from ...errors import InvalidConfig, InvalidRequest
from ...kernels.native.library import usable_variants
from ...params import Request, SamplingParams
from ...progress import ProgressBar
from ...results import BatchSummary, Completion
from ..bulk import CompletionStream, Feed
from ..openai_format import error_body
from ..session import Session
from .rows import Input, Row, Source
from .store import Store

if TYPE_CHECKING:
    from ...engine.loading import Loaded

_Result = TypeVar("_Result")
_NUMERICS = ("backend", "cpu_variant", "dtype", "quantization", "kv_dtype", "tensor_parallel")
_EXTRAS = ("reasoning", "tool_calls", "parsed", "parse_error", "logprobs", "prompt_logprobs", "top_logprobs")


def _options(params: SamplingParams) -> dict[str, Any]:
    """Those that shape the text, as JSON, leaving out any at its default."""
    options = params.model_dump(
        mode="json", exclude_defaults=True, exclude={"seed", "timeout", "priority", "schema", "tools"}
    )
    shapes = {
        "schema": None if params.schema is None else json_schema(params.schema)[0],
        "tools": tool_schemas(params) or None,
    }
    return options | {name: value for name, value in shapes.items() if value is not None}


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
        self._input = self._input or Input(self.source)
        return self._input

    def _open(self, loaded: "Loaded") -> tuple[Input, dict[str, Any], bytearray]:
        source = self.source
        plan = loaded.plan
        rows = self.read_input()
        reading = {
            "format": rows.format,
            "column": source.column,
            "chat": source.chat,
            "keep_columns": source.keep_columns,
        }
        job = {
            "input": {"sha256": rows.file.sha256, **reading},
            "model": plan.model,
            "revision": loaded.revision,
            "fingerprints": loaded.fingerprints(),
            "options": _options(self.params),
            "seed": secrets.randbits(53) if self.params.seed is None else self.params.seed,
            "max_context": plan.max_context,
            "date": datetime.now().isoformat(timespec="seconds"),
            "numerics": {"device": plan.device.split(":")[0], **{name: getattr(plan, name) for name in _NUMERICS}},
        }
        self.store.lock()
        if saved := self.store.saved_job():
            self._check_same(saved, job)
        else:
            self.store.save_job(job)
        return rows, saved or job, self.store.open(rows.count, self.retry_errors)

    def _check_same(self, saved: dict[str, Any], job: dict[str, Any]) -> None:
        def changes(part: str, names: Any) -> list[str]:
            old, new = saved[part], job[part]
            return [f"{n} was {old.get(n)!r:.80} and is {new.get(n)!r:.80}" for n in names if old.get(n) != new.get(n)]

        differences = []
        if saved["input"]["sha256"] != job["input"]["sha256"]:
            differences.append("the input file has other content")
        differences += changes("input", sorted(saved["input"].keys() - {"sha256"}))
        differences += changes("options", saved["options"] | job["options"])
        began = f"{saved['model']} at revision {saved['revision']}" if saved["revision"] else saved["model"]
        for name, fingerprint in saved["fingerprints"].items():
            if job["fingerprints"].get(name) != fingerprint:
                differences.append(f"the model has other {name} than {began} had")
        if self.params.seed not in (None, saved["seed"]):
            differences.append(f"seed was {saved['seed']} and is {self.params.seed}")
        if job["max_context"] < saved["max_context"]:
            differences.append(f"max_context was {saved['max_context']:,} and is only {job['max_context']:,}")
        if differences := differences + changes("numerics", saved["numerics"]):
            raise InvalidConfig(
                f"{self.store.output} belongs to a job that differs from this one: {'; '.join(differences)}. Run it as "
                "it began, or choose another output. To finish on other hardware, and accept other rounding, remove "
                f"that entry from the numerics in {self.store.job_path.name}."
            )

    async def run(self, session: Session) -> BatchSummary:
        async def aside(function: Callable[..., _Result], *arguments: Any) -> _Result:
            return function(*arguments) if session.blocking else await anyio.to_thread.run_sync(function, *arguments)

        async def read_aside(requests: Iterator[Request]) -> AsyncIterator[Request]:
            while some := await aside(lambda: list(islice(requests, 16))):
                for request in some:
                    yield request

        started = time.monotonic()
        tokens = 0
        store = self.store
        loaded = await session.loaded()
        with ExitStack() as resources:
            resources.callback(store.close)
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

            feed = Feed(session, self.params.model_copy(update={"seed": job["seed"]}), None, amend)
            requests = (row.request() for row in rows.rows(done))
            async with CompletionStream(feed, requests if session.blocking else read_aside(requests)) as results:
                async for result in results:
                    row = _openai_row(result, loaded, now) if rows.openai else _plain_row(result)
                    await aside(store.append, _with_columns(row, result.metadata))
                    tokens += result.usage.completion_tokens
                    if bar:
                        bar.advance(tokens=result.usage.completion_tokens)
            await aside(store.sync)
        seconds = time.monotonic() - started
        return BatchSummary(
            rows=store.rows, errors=store.errors, resumed=resumed, generated_tokens=tokens, seconds=seconds
        )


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
