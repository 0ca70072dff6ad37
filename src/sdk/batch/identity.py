"""What a job's file records, and whether a run is that same job."""

import json
import secrets
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from ...engine.prompts.structured_output import json_schema
from ...engine.prompts.tools import read_tools
from ...errors import InvalidConfig
from ...params import OWN_ADAPTER, SamplingParams
from . import format_1
from .rows import Input, Source
from .store import VERSION, Store
from .text_input import TextInput

if TYPE_CHECKING:
    from ...engine.runtime.loading import Loaded

JobFile = dict[str, Any]
_NUMERICS = ("backend", "cpu_variant", "dtype", "quantization", "kv_dtype", "tensor_parallel")


def encoding_of(saved: JobFile | None, source: Source) -> str | None:
    """A job goes on reading its input as it began, unless it found that unreadable."""
    if not saved or saved["input"]["format"] in ("jsonl", "parquet") or not source.path.is_file():
        return None
    if saved["headrace_job"] > 1:
        return str(saved["input"]["encoding"])
    return "cp1252" if format_1.encoding(source.path) == "cp1252" else None


def _options(params: SamplingParams, version: int) -> dict[str, Any]:
    """Those that shape the text, as JSON, leaving out any at its default."""
    options = params.model_dump(
        mode="json", exclude_defaults=True, exclude={"seed", "timeout", "priority", "schema", "tools"}
    )
    shapes = {
        "schema": None if params.schema is None else json_schema(params.schema).shown,
        "tools": [tool.shown for tool in read_tools(params)] or None,
    }
    if version == 1:
        shapes = format_1.shapes(params)
    given = {name: value for name, value in shapes.items() if value is not None}
    return options | dict(json.loads(json.dumps(given, default=str)))


class Task(NamedTuple):
    """What is done with each row. `embedding` has the options of `embed`, if it is that."""

    params: SamplingParams
    embedding: dict[str, Any] | None


def adapter_digests(rows: Input, loaded: "Loaded", task: Task) -> dict[str, str | None]:
    """Of those that the job names, so that loading another for other work does not stop it."""
    adapters = dict(loaded.loop.register.adapters)
    names = {task.params.adapter or OWN_ADAPTER, *rows.adapters}
    return {name: adapters[name].digest for name in names if name in adapters}


def describe_job(rows: Input, loaded: "Loaded", task: Task, version: int = VERSION) -> JobFile:
    source, plan, framing = rows.source, loaded.plan, rows.source.framing
    reading = {
        "format": rows.format,
        "column": source.column,
        "chat": framing.chat,
        "keep_columns": source.keep_columns,
    }
    newer = {"template": framing.template, "system": framing.system, "id_column": source.id_column}
    return {
        "input": {"sha256": rows.sha256, **reading, **newer, "encoding": rows.encoding, "rows": rows.count},
        "model": plan.model,
        "revision": loaded.revision,
        "fingerprints": loaded.fingerprints(),
        "adapters": adapter_digests(rows, loaded, task),
        "options": _options(task.params, version) | ({} if task.embedding is None else {"embed": task.embedding}),
        "seed": secrets.randbits(53) if task.params.seed is None else task.params.seed,
        "max_context": plan.max_context,
        "date": datetime.now().isoformat(timespec="seconds"),
        "numerics": {"device": plan.device.split(":")[0], **{name: getattr(plan, name) for name in _NUMERICS}},
    }


def over_all_rows(job: JobFile, rows: Input, adapters: dict[str, str | None]) -> JobFile:
    """The job as it is saved, for its input as that is now."""
    extent = {"sha256": rows.sha256, "rows": rows.count, "rows_sha256": rows.digest(rows.count)}
    return job | {"input": job["input"] | extent, "adapters": adapters}


def _has_only_grown(saved: JobFile, rows: Input) -> bool:
    if "rows_sha256" in saved:
        return bool(saved["rows"] <= rows.count and rows.digest(saved["rows"]) == saved["rows_sha256"])
    return isinstance(rows, TextInput) and format_1.begins_with(rows.source.path, saved["sha256"])


def check_same(saved: JobFile, rows: Input, loaded: "Loaded", task: Task, store: Store) -> None:
    """What the saved job derived is compared by the formulas of its format. Options that it lacks were not set."""
    job, params = describe_job(rows, loaded, task, saved["headrace_job"]), task.params

    def changes(part: str, names: Any) -> list[str]:
        old, new = saved[part], job[part]
        return [f"{n} was {old.get(n)!r:.80} and is {new.get(n)!r:.80}" for n in names if old.get(n) != new.get(n)]

    differences = []
    is_same_input = saved["input"]["sha256"] == rows.sha256
    if not is_same_input and not _has_only_grown(saved["input"], rows):
        differences.append("the input file has other content")
    compared = {*saved["input"], "template", "system", "id_column"} - {"sha256", "rows_sha256"}
    differences += changes("input", sorted(compared if is_same_input else compared - {"rows"}))
    adapters = saved.get("adapters", {})
    for name in sorted({*adapters, params.adapter or OWN_ADAPTER}):
        if adapters.get(name) != job["adapters"].get(name):
            differences.append(f"the adapter {repr(name) if name else 'that is the model'} is not the same")
    differences += changes("options", saved["options"] | job["options"])
    began = f"{saved['model']} at revision {saved['revision']}" if saved["revision"] else saved["model"]
    for name, fingerprint in saved["fingerprints"].items():
        if job["fingerprints"].get(name) != fingerprint:
            differences.append(f"the model has other {name} than {began} had")
    if params.seed not in (None, saved["seed"]):
        differences.append(f"seed was {saved['seed']} and is {params.seed}")
    if job["max_context"] < saved["max_context"]:
        differences.append(f"max_context was {saved['max_context']:,} and is only {job['max_context']:,}")
    numerics = saved["numerics"].keys()
    if saved["numerics"].get("backend") == "transformers":
        # Its bits varied with load anyway, and its family may since have gained our kernels.
        numerics -= {"backend", "cpu_variant"}
    if differences := differences + changes("numerics", sorted(numerics)):
        raise InvalidConfig(
            f"{store.output} belongs to a job that differs from this one: {'; '.join(differences)}. Run it as "
            "it began, or choose another output. To finish on other hardware, and accept other rounding, remove "
            f"that entry from the numerics in {store.job_path.name}."
        )
    if saved["headrace_job"] == 1 and isinstance(rows, TextInput) and (mistake := format_1.misreading(rows)):
        raise InvalidConfig(
            f"{store.output} was begun by an earlier headrace that misread {rows.source.path}: {mistake}. Its rows "
            "are not this file's, so the job can't go on. They are untouched. Choose another output."
        )
