"""What a job's file records, and whether a run is that same job."""

import json
import secrets
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ...engine.prompts.output_shapes import json_schema
from ...engine.prompts.tools import read_tools
from ...errors import InvalidConfig
from ...params import SamplingParams
from . import format_1
from .rows import Input, Source
from .store import VERSION, Store

if TYPE_CHECKING:
    from ...engine.loading import Loaded

JobFile = dict[str, Any]
_NUMERICS = ("backend", "cpu_variant", "dtype", "quantization", "kv_dtype", "tensor_parallel")


def encoding_of(saved: JobFile | None, source: Source) -> str | None:
    """A job goes on reading its input as it began, unless it found that unreadable."""
    if not saved or saved["input"]["format"] == "jsonl" or not source.path.is_file():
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


def describe_job(rows: Input, loaded: "Loaded", params: SamplingParams, version: int = VERSION) -> JobFile:
    source, plan = rows.source, loaded.plan
    reading = {"format": rows.format, "column": source.column, "chat": source.chat, "keep_columns": source.keep_columns}
    return {
        "input": {"sha256": rows.file.sha256, **reading, "encoding": rows.file.encoding, "rows": rows.count},
        "model": plan.model,
        "revision": loaded.revision,
        "fingerprints": loaded.fingerprints(),
        "options": _options(params, version),
        "seed": secrets.randbits(53) if params.seed is None else params.seed,
        "max_context": plan.max_context,
        "date": datetime.now().isoformat(timespec="seconds"),
        "numerics": {"device": plan.device.split(":")[0], **{name: getattr(plan, name) for name in _NUMERICS}},
    }


def check_same(saved: JobFile, rows: Input, loaded: "Loaded", params: SamplingParams, store: Store) -> None:
    """Only what the saved job recorded is compared, and by the formulas of its format."""
    job = describe_job(rows, loaded, params, saved["headrace_job"])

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
    if saved["headrace_job"] == 1 and (mistake := format_1.misreading(rows)):
        raise InvalidConfig(
            f"{store.output} was begun by an earlier headrace that misread {rows.source.path}: {mistake}. Its rows "
            "are not this file's, so the job can't go on. They are untouched. Choose another output."
        )
