"""Decides whether a run is the job that an output belongs to. Each value is compared by the job's own format."""

import logging
import secrets
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time
from typing import Any

from ...engine.prompts.preparer import BULK_MAX_TOKENS
from ...errors import InvalidConfig
from ...params import OWN_ADAPTER, SamplingParams
from ...validation import declarations
from .formats import CURRENT_FORMAT, JOB_FORMATS
from .formats.format_2 import Format2
from .formats.format_5 import task_entry
from .job import JobFile, ModelIdentity, RowTask
from .rows import Input
from .source import Source
from .store import DONE, Store

logger = logging.getLogger("headrace")
_SHARD_SEED = 0  # shards can't agree on a random one


def format_of(saved: JobFile | None) -> Format2:
    return JOB_FORMATS[saved["headrace_job"]] if saved else CURRENT_FORMAT


def is_older(saved: JobFile | None) -> bool:
    """Returns whether the job reads its input by the rules of format 1 or 2."""
    return format_of(saved).version < 3


def _is_same_text(saved: JobFile, rows: Input) -> bool:
    is_recoded = format_of(saved).may_change_encoding and saved["input"]["encoding"] != rows.encoding
    return saved["input"]["sha256"] == rows.sha256 and not is_recoded


def updated_job(
    saved: JobFile | None, job_format: Format2, rows: Input, model: ModelIdentity, task: RowTask
) -> JobFile:
    """Returns the job's file, with all the rows that the input has and all the loaded adapters that they name."""
    if saved:
        job = saved if _is_same_text(saved, rows) else job_format.extend(saved, rows)
        adapters = job.get("adapters", {}) | job_format.adapter_digests(rows, model, task)
        return job if adapters == job.get("adapters", {}) else job | {"adapters": adapters}
    seed, now = secrets.randbits(53), datetime.now()
    if task.shard:
        seed, now = _SHARD_SEED, datetime.combine(date.today(), time())
    seed = seed if task.params.seed is None else task.params.seed
    job = job_format.describe(rows, model, task, seed, task.date or now.isoformat(timespec="seconds"))
    job["options"] |= _unknown_options(task.params, job_format)
    if job.get("template_reads_date") and rows.has_chats and not task.date:
        logger.warning("The chat template shows the date. If shards may start on different days, give them one --date.")
    return job_format.extend(job, rows)


def with_larger_max_tokens(saved: JobFile, params: SamplingParams) -> JobFile:
    """Returns the job with the `max_tokens` of a run that retries its cut-off rows."""
    options = dict(saved["options"])
    before, now = reply_limit(options.pop("max_tokens", None)), reply_limit(params.max_tokens)
    if now < before:
        raise InvalidConfig(f"retry_cut_off needs a larger max_tokens than the job's {before:,}, not {now:,}.")
    if now == before and saved["options"].get("max_tokens") == params.max_tokens:
        return saved
    return saved | {"options": options if params.max_tokens is None else options | {"max_tokens": params.max_tokens}}


def reply_limit(max_tokens: int | None) -> int:
    return BULK_MAX_TOKENS if max_tokens is None else max_tokens


def changes(old: Mapping[str, Any], new: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    return [f"{n} was {old.get(n)!r:.80} and is {new.get(n)!r:.80}" for n in names if old.get(n) != new.get(n)]


def saved_encoding(saved: JobFile | None, source: Source) -> str | None:
    """An unchanged input is read in the encoding that the job began with, whatever detection would say."""
    if not saved or saved["input"]["format"] not in ("csv", "tsv", "lines") or not source.path.is_file():
        return None
    return format_of(saved).encoding(saved, source.path)


def with_saved_defaults(saved: JobFile, params: SamplingParams) -> SamplingParams:
    """An option that neither the caller nor the saved job sets keeps the default that the job began with."""
    are_set = params.model_fields_set | saved["options"].keys()
    defaults = format_of(saved).option_defaults.items()
    changed = {name: value for name, value in defaults if name not in are_set and getattr(params, name) != value}
    return params.model_copy(update=changed)


def _unknown_options(params: SamplingParams, job_format: Format2) -> dict[str, Any]:
    """Returns the options that are part of a job's identity but newer than its format, unless at their default."""
    elsewhere = {name for name, each in declarations(type(params)).items() if each.effects.job_entry != "options"}
    return params.model_dump(mode="json", exclude_defaults=True, exclude={*elsewhere, *job_format.option_defaults})


def check_same(saved: JobFile, rows: Input, model: ModelIdentity, task: RowTask, store: Store) -> None:
    """Raises InvalidConfig, naming every difference, unless this run may add rows to the saved job."""
    differences, in_numerics = _differences(saved, rows, model, task)
    if differences or in_numerics:
        advice = "Run it as it began, or choose another output."
        if [each.partition(" ")[0] for each in differences] == ["max_tokens"]:
            advice += " To run its cut-off rows again with a larger max_tokens, add retry_cut_off (--retry-cut-off)."
        if not differences:
            advice += f" To accept other rounding, remove what differs from the numerics in {store.job_path.name}."
        raise InvalidConfig(
            f"{store.output} belongs to a job that differs from this one: {'; '.join(differences + in_numerics)}. "
            f"{advice}"
        )
    if mistake := format_of(saved).misreading(rows):
        raise InvalidConfig(
            f"{store.output} was begun by an earlier headrace that misread {rows.source.path}: {mistake}. Its rows "
            "are not this file's, so the job can't go on. They are untouched. Choose another output."
        )


def check_same_rows(saved: JobFile, rows: Input, store: Store, retry_errors: bool, limit: int | None) -> None:
    """A row may be corrected only if this run is going to answer it."""
    changed = () if _is_same_text(saved, rows) else format_of(saved).changed_rows(saved, rows)
    answered = store.layout.rows_with(store.states, DONE)
    if (index := next((index for index in changed if answered[index]), None)) is not None:
        advice = "has an answer. Restore it"
        if limit is not None and index >= limit:
            advice = "has been run, and is past limit. If that row failed, retry it without limit. Otherwise restore it"
        elif not retry_errors:
            advice = "has been run. If that row failed, add retry_errors (--retry-errors). Otherwise restore it"
        began = saved["input"]["encoding"]
        note = "" if began == rows.encoding else f" The file was read as {began}, and is read as {rows.encoding}."
        raise InvalidConfig(
            f"{store.output} belongs to a job that differs from this one: the input file has other content in the row "
            f"with index {index}, which {advice}, or choose another output.{note}"
        )


def _differences(saved: JobFile, rows: Input, model: ModelIdentity, task: RowTask) -> tuple[list[str], list[str]]:
    """Returns the differences in what the job computes, and those that only change its rounding."""
    job_format, params = format_of(saved), task.params
    job = job_format.describe(rows, model, task, saved["seed"], saved["date"])
    job["options"] |= _unknown_options(params, job_format)

    job.setdefault("task", task_entry(rows, task))  # the jobs of earlier formats had none of these options

    def changes_in(part: str, names: Any) -> list[str]:
        return changes(saved.get(part, {}), job.get(part, {}), names)

    differences = []
    is_same_input = saved["input"]["sha256"] == rows.sha256
    if not is_same_input and not job_format.has_only_grown(saved, rows):
        has_shrunk = rows.count < saved["input"].get("rows", 0)
        differences.append("the input file has other content" + (", and fewer rows" if has_shrunk else ""))
    if (column := rows.source.framing.image_column) != saved["input"].get("image_column"):
        differences.append(f"image_column was {saved['input'].get('image_column')!r} and is {column!r}")
    # Format 1 has no entry for these three, since its jobs could not set them.
    compared = {*saved["input"], "template", "system", "id_column"} - {"sha256", "rows_sha256", "image_column"}
    if job_format.may_change_encoding:
        compared.remove("encoding")
    differences += changes_in("input", sorted(compared if is_same_input else compared - {"rows"}))
    adapters = saved.get("adapters", {})
    for name in sorted({*adapters, params.adapter or OWN_ADAPTER}):
        if adapters.get(name) != model.adapter_digests.get(name):
            differences.append(f"the adapter {repr(name) if name else 'that is the model'} is not the same")
    differences += changes_in("task", saved.get("task", {}) | job["task"])
    differences += changes_in("options", saved["options"] | job["options"])
    differences += changes_in("engine", saved.get("engine", ()))
    began = f"{saved['model']} at revision {saved['revision']}" if saved["revision"] else saved["model"]
    for name, fingerprint in saved["fingerprints"].items():
        # Without its vision encoder, an engine answers text alike, and refuses each row that has an image.
        is_absent = (model.is_gguf and name == "settings") or (not model.vision and name.startswith("vision"))
        if job["fingerprints"].get(name) != fingerprint and not is_absent:
            differences.append(f"the model has other {name} than {began} had")
    if params.seed not in (None, saved["seed"]):
        differences.append(f"seed was {saved['seed']} and is {params.seed}")
    if task.date not in (None, saved["date"]):
        differences.append(f"date was {saved['date']} and is {task.date}")
    if job["max_context"] < saved["max_context"]:
        differences.append(f"max_context was {saved['max_context']:,} and is only {job['max_context']:,}")
    numerics = saved["numerics"].keys() - {"cpu_variant"}  # older jobs name one, but all give the same bits
    if saved["numerics"].get("backend") == "transformers":
        # The fallback was not batch-invariant anyway, and the architecture may since have gained our kernels.
        numerics -= {"backend"}
    return differences, changes_in("numerics", sorted(numerics))
