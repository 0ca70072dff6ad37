"""Prepares a job's rows as the engine would, to show their prompts and count their tokens. It loads no weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from ...config import EngineConfig
from ...engine.prompts.intake import snapshot
from ...engine.prompts.preparer import Preparer
from ...engine.requests.tasks import GenerateTask
from ...engine.requests.ticket import Ticket
from ...engine.runtime.loading import load_preparer
from ...errors import InvalidRequest
from ...params import Request, merge
from ..vectors import Pooler
from .answering import Answering, Conditions, answering_for
from .job import RowTask
from .layout import Layout
from .openai_rows import OpenAiAnswering, ServedModel, poolers_for
from .options import check_schemas, read_options, suited_to
from .origins import origin_of
from .rows import Input, Row

_SHOWN = 3  # prompts, and errors
_SHOWN_CHARACTERS = 2000


@dataclass
class _Totals:
    rows: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    longest: int = 0
    most_output_tokens: int = 0
    errors: list[str] = field(default_factory=list)


async def dry_run(model: str, config: EngineConfig, input: Any, options: Mapping[str, Any]) -> Iterator[str]:
    """Returns the lines of the report. The first prompts come before the other rows have been read."""
    origin = origin_of(input)
    source, task, run = read_options(origin.path, None, options)
    rows = origin.open(source, None)
    rows.check_fields()
    check_schemas((task := suited_to(task, rows)).params)
    preparer = load_preparer(model, config)
    if task.embedding is None:
        preparer.check_generates()
    if source.image_columns:
        preparer.encoder.image_placer()
    layout = Layout(task, rows.count)
    skipped = bytearray(~layout.rows_with(bytearray(layout.size), 0, run.limit))
    answering = await _answering(model, config, preparer, rows, task)
    return _report(rows.requests(skipped, preparer.encoder.tokenizer), answering, preparer, layout.samples)


async def _answering(model: str, config: EngineConfig, preparer: Preparer, rows: Input, task: RowTask) -> Answering:
    async def make_pooler(dimensions: int | None, prompt_name: str | None) -> Pooler:
        return Pooler(0, preparer.texts("embed").prompt_named(prompt_name))

    conditions = Conditions(None, datetime.fromisoformat(task.date) if task.date else datetime.now(), None)
    embedding = task.embedding
    if not rows.openai_url:
        return answering_for(task, conditions, None if embedding is None else await make_pooler(**embedding))
    poolers = None if embedding is None else await poolers_for(make_pooler, embedding, rows.embedding_options)
    served = ServedModel(model, preparer.encoder.tokenizer, config.adapters or ())
    return OpenAiAnswering(task, conditions, served, poolers)


def _prepared(request: Request, answering: Answering, preparer: Preparer) -> tuple[list[int], int]:
    """Returns a request's tokens, and the most that it may generate."""
    task = answering.task(request, merge(answering.params, request.params), 0)
    prompt, size = snapshot(answering.prompt(task))
    job = preparer.prepare(Ticket(replace(task, prompt=prompt, size=size)), draw_aside=lambda draw: None)
    tokens = list(job.sequence.tokens)
    if isinstance(task, GenerateTask):
        return tokens, job.sequence.limit - len(tokens)
    return tokens + list(getattr(job.complete().result, "token_ids", ())[-1:]), 0  # a last token is scored, and not run


def _report(rows: Iterator[Row], answering: Answering, preparer: Preparer, samples: int) -> Iterator[str]:
    totals = _Totals()
    for row in rows:
        totals.rows += 1
        try:
            prepared = [_prepared(each, answering, preparer) for each in answering.requests(row, [0])]
        except InvalidRequest as error:
            totals.failed += 1
            totals.errors += [f"  {row.place}: {error}"][: _SHOWN - len(totals.errors)]
            continue
        tokens, most_output = max(prepared, key=lambda each: len(each[0]))
        # A row's labels share its prompt, and the texts of a row in OpenAI's format don't.
        totals.prompt_tokens += sum(len(each) for each, _ in prepared) if row.url else len(tokens)
        totals.longest = max(totals.longest, len(tokens))
        totals.most_output_tokens += most_output * samples
        if totals.rows - totals.failed <= _SHOWN:
            yield f"--- index {row.index} ({row.place}), {len(tokens):,} tokens ---"
            yield _shown(tokens, preparer)
    yield f"--- {totals.rows:,} rows, of which {totals.failed:,} would fail ---"
    yield from totals.errors
    mean = totals.prompt_tokens / max(1, totals.rows - totals.failed)
    yield f"Prompt tokens: {totals.prompt_tokens:,} in all, {mean:,.1f} on average, and {totals.longest:,} at most."
    if totals.most_output_tokens:
        yield f"Generated tokens: at most {totals.most_output_tokens:,}."
    yield f"max_context: {preparer.encoder.max_context:,}, if the memory plan does not lower it."


def _shown(tokens: list[int], preparer: Preparer) -> str:
    """Shortens a long run of one token, as an image has, and the middle of a long prompt."""
    tokenizer, pieces, plain = preparer.encoder.tokenizer, [], list[int]()
    for token, run in groupby(tokens):
        count = len(list(run))
        plain += [token] * (count if count < 16 else 1)
        if count >= 16:
            pieces.append(f"{tokenizer.decode(plain, False)}[× {count:,}]")
            plain = []
    text, half = "".join(pieces) + tokenizer.decode(plain, False), _SHOWN_CHARACTERS // 2
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} more characters]\n{text[-half:]}"
