"""Runs a batch job, or what is left of it."""

import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import anyio.to_thread

from ...engine.prompts.structured_output import json_schema
from ...engine.prompts.tools import read_tools
from ...engine.requests.ticket import Ticket
from ...errors import InvalidConfig, InvalidRequest
from ...params import EMBEDDING_OPTIONS, Request, SamplingParams, merge
from ...progress import ProgressBar
from ...results import BatchSummary
from ...validation import given_options
from ..bulk import ResultStream
from ..extras import require
from ..feed import Feed
from ..framing import Framing
from ..session import Session
from ..vectors import Pooler
from .answering import Answering
from .answers import Columns
from .csv_store import CsvStore
from .identity import check_same, check_same_rows, format_of, saved_encoding, updated_job, with_saved_defaults
from .job import JobFile, ModelIdentity, RowTask
from .older_input import OlderInput, OlderTextInput
from .openai_rows import OpenAiAnswering, poolers_for
from .rows import Input, Source
from .store import Store
from .text_input import TextInput

_Result = TypeVar("_Result")
_PARQUET = (".parquet", ".pq")
_CSV = (".csv", ".tsv")
_EMBEDDING_KEYWORDS = ("dimensions", "prompt_name")
_OTHER_FORMATS = (".arrow", ".feather", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".bz2", ".xz")


def _is_older(saved: JobFile | None) -> bool:
    return format_of(saved).version < 3


def _open_input(source: Source, saved: JobFile | None) -> Input:
    path = source.path
    is_parquet = source.format == "parquet" or path.is_dir()
    if not source.format and path.is_file():
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1" or path.suffix.lower() in _PARQUET
    if not is_parquet:
        return (OlderTextInput if _is_older(saved) else TextInput)(source, saved_encoding(saved, source))
    require("pyarrow", "parquet")
    from .formats.parquet_reader import ParquetReader
    from .parquet_input import ParquetInput

    class OlderParquetInput(OlderInput, ParquetInput):
        _reader_type = ParquetReader

    return (OlderParquetInput if _is_older(saved) else ParquetInput)(source)


def _open_store(output: Path) -> Store:
    if output.suffix.lower() in _CSV:
        return CsvStore(output)
    if output.suffix.lower() not in _PARQUET:
        return Store(output)
    require("pyarrow", "parquet")
    from .parquet_store import ParquetStore

    return ParquetStore(output)


async def _model_identity(session: Session) -> ModelIdentity:
    info, weights = await session.model_info(), await session.weights()
    return ModelIdentity(
        name=session.plan.model,
        revision=info.revision,
        plan=session.plan,
        options=session.config,
        adapter_digests=session.adapter_digests,
        weights_version=weights.version,
        weight_samples=weights.samples,
        vision=None if info.image_settings is None else (weights.vision_samples, info.image_settings),
        is_gguf=info.is_gguf,
        config=info.config,
        generation_config=info.generation_config,
        tokenizer=info.tokenizer,
    )


class BatchRun:
    def __init__(self, source: Source, output: Path, task: RowTask, retry_errors: bool, progress: bool) -> None:
        self.source = source
        self.store = _open_store(output)
        self.task = task
        self.retry_errors = retry_errors
        self.progress = progress
        self._input: Input | None = None
        written = [path.resolve() for path in (output, self.store.job_path, self.store.rows_path)]
        if source.path.resolve() in written or source.path.resolve() in written[0].parents:
            raise InvalidConfig(f"{output} would overwrite the input, or be part of it. Choose another output.")

    @classmethod
    def of(
        cls,
        input: str | os.PathLike[str],
        output: str | os.PathLike[str],
        params: SamplingParams | None,
        given: Mapping[str, Any],
    ) -> "BatchRun":
        """Makes a run from the arguments of `run_batch`. `given` holds `BatchOptions`."""
        options = dict(given)
        take = options.pop
        framing = Framing(take("template", None), take("system", None), take("chat", False), take("image_column", None))
        keep = take("keep_columns", False)
        keep = keep if isinstance(keep, bool) else list(keep.split(",") if isinstance(keep, str) else keep or ())
        columns = take("column", None), take("id_column", None)
        source = Source(Path(input), take("format", None), *columns, framing, keep, take("encoding", None))
        embeds, embedding = take("embed", False), {name: take(name, None) for name in _EMBEDDING_KEYWORDS}
        retry_errors, progress = take("retry_errors", False), take("progress", False)
        task = _row_task(merge(params, options), embedding if embeds else None)
        if not embeds and any(value is not None for value in embedding.values()):
            raise InvalidRequest("dimensions and prompt_name are for embedding. Add embed=True (--embed).")
        if embeds and framing.makes_chats:
            raise InvalidRequest(
                "Embedding takes plain text, so it can't be combined with chat, system or image_column."
            )
        return cls(source, Path(output), task, retry_errors, progress)

    def engine_options(self, model: str) -> dict[str, Any]:
        """Returns the engine options that the saved job began with."""
        job = self.store.saved_job()
        return {"revision": job["revision"]} if job and job["model"] == model else {}

    def read_input(self) -> Input:
        """Opens the input as the saved job's format reads it, if there is such a job."""
        if not self._input:
            saved = self.store.saved_job()
            if isinstance(self.store, CsvStore) and _is_older(saved):
                self.store = Store(self.store.output)  # those formats wrote JSON Lines under such a name too
            self._format, self._input = format_of(saved), _open_input(self.source, saved)
            url, embedding = self._input.openai_url, self.task.embedding
            if url and self.source.image_columns:
                raise InvalidRequest(f"{self.source.path} is an OpenAI Batch file, whose images go in its messages.")
            if url and url.endswith("/embeddings"):
                self.task = _row_task(self.task.params, embedding or dict.fromkeys(_EMBEDDING_KEYWORDS))
            elif url and embedding:
                raise InvalidRequest(f"{self.source.path} asks for {url[:80]}, so it can't be embedded.")
        return self._input

    def _open(self, rows: Input, model: ModelIdentity) -> tuple[JobFile, bytearray]:
        """Starts or resumes the job. Returns its file, and a flag for each row that is done."""
        store = self.store
        if not store.saved_job():
            _check_name(store.output)
        store.check_suits(rows)
        _check_schemas(self.task.params)
        store.lock()
        if saved := store.saved_job():
            self.task = RowTask(with_saved_defaults(saved, self.task.params), self.task.embedding)
            check_same(saved, rows, model, self.task, store)
        done = store.progress(rows, self.retry_errors)
        if saved:
            check_same_rows(saved, rows, done, store, self.retry_errors)
        job = updated_job(saved, self._format, rows, model, self.task)
        if job is not saved:
            store.save_job(job)
        store.open(done)
        return job, done

    async def run(self, session: Session) -> BatchSummary:
        files = threading.Lock()  # a cancelled call's thread keeps running, and must end before the files close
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
            summary = await self._answer(session, aside)
            close()  # Ctrl-C may land in either attempt, and the output must not stay locked
            return summary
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

        started, tokens = time.monotonic(), 0
        rows = await aside(self.read_input)
        store, embedding, model = self.store, self.task.embedding, await _model_identity(session)
        session.check_adapter(self.task.params.adapter)
        pooler = None if embedding is None else await Pooler.to_embed(session, **embedding)
        if not pooler:
            await session.check_generates()
        if self.source.image_columns:
            await session.check_takes_images()
        with ExitStack() as resources:
            job, done = await aside(self._open, rows, model)
            if pooler and store.vector_width:  # the release that began the job may have had another default
                pooler.width = store.vector_width
            resumed, answering = store.rows, Answering(session, model, job, pooler)
            if rows.openai_url:
                poolers = None if embedding is None else await poolers_for(session, embedding, rows.embedding_options)
                answering = OpenAiAnswering(session, model, job, poolers)
            bar = resources.enter_context(closing(ProgressBar("Rows", rows.count, resumed))) if self.progress else None

            def save(tickets: list[Ticket[Any]]) -> None:
                for ticket in tickets:
                    if answer := answering.answer(ticket):
                        store.append(store.with_columns(answer, ticket.task.metadata.row))

            feed = Feed(session, self.task.params.model_copy(update={"seed": job["seed"]}), answering, ordered=False)
            requests = (each for row in rows.requests(done, model.tokenizer) for each in answering.requests(row))
            async with ResultStream(feed, requests if session.blocking else read_aside(requests)) as results:
                resources.callback(results.abandon)  # Ctrl-C may land in the stream's own exit
                while ended := await results.ended_tickets():
                    before = store.rows
                    await aside(save, ended)
                    tokens += (new := sum(each.result.usage.completion_tokens for each in ended if each.result))
                    if bar:
                        bar.advance(store.rows - before, tokens=new)
            await aside(store.finish, rows, Columns(self.task.params, pooler.width if pooler else None))
        seconds = time.monotonic() - started
        return BatchSummary(
            rows=store.rows,
            resumed=resumed,
            generated_tokens=tokens,
            seconds=seconds,
            skipped=rows.skipped,
            **store.tally,
        )


def _row_task(params: SamplingParams, embedding: dict[str, Any] | None) -> RowTask:
    if embedding is not None and given_options(params).keys() - EMBEDDING_OPTIONS:
        raise InvalidRequest("Embedding takes plain text, and of the sampling options only truncate and adapter.")
    return RowTask(params, embedding)


def _check_schemas(params: SamplingParams) -> None:
    """Raises InvalidRequest for a malformed schema or tool, which a job format's formulas don't check for."""
    if params.schema is not None:
        json_schema(params.schema)
    read_tools(params)


def _check_name(output: Path) -> None:
    if output.suffix.lower() in _OTHER_FORMATS:
        raise InvalidConfig(
            f"The output is JSON Lines, CSV or Parquet, not {output.suffix}. End its name in .jsonl, .csv or .parquet."
        )
