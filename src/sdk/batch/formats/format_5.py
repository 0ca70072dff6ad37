"""Job format 5, as its differences from format 4. Never change these formulas: stored jobs are compared by them."""

import json
import zlib
from typing import Any

from ..job import JobFile, ModelIdentity, RowTask
from ..rows import Input
from .format_4 import Format4


class Format5(Format4):
    """A job may sample, classify or score its rows, and may be one shard of them."""

    version = 5

    def describe(self, rows: Input, model: ModelIdentity, task: RowTask, seed: int, date: str) -> JobFile:
        job = super().describe(rows, model, task, seed, date) | {"task": task_entry(rows, task)}
        if task.shard:
            templates = [*model.tokenizer.templates.values(), *model.tokenizer.additional_templates.values()]
            job["template_reads_date"] = any("strftime_now" in template for template in templates)
        return job

    def extend(self, job: JobFile, rows: Input) -> JobFile:
        """A shard also records what `merge` must know of the input, which it does not read."""
        job = super().extend(job, rows)
        if "shard" in job["task"]:
            job["survey"] = {
                "kept_columns": rows.kept_names,
                "has_options": rows.has_options,
                "has_chats": rows.has_chats,
                "openai_url": rows.openai_url,
            }
        return job


def task_entry(rows: Input, task: RowTask) -> dict[str, Any]:
    """Returns the options that no earlier format had, leaving out those that are not set."""
    options = {
        "n": task.n,
        "labels": task.labels and list(task.labels),
        "score_column": rows.source.score_column,
        "token_ids": task.token_ids,
        "sheet": rows.source.sheet,
        "shard": task.shard and list(task.shard),
    }
    return {name: value for name, value in options.items() if value}


def object_checksum(row: dict[str, Any]) -> int:
    """Returns the checksum of a row of Python objects."""
    return zlib.crc32(json.dumps(row, default=fingerprint, skipkeys=True).encode())


def fingerprint(value: Any) -> Any:
    """Returns what stands in JSON for bytes, a PIL image or any other object."""
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value)
    return [value.size, zlib.crc32(value.tobytes())] if hasattr(value, "getpixel") else str(value)
