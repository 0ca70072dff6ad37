"""Job format 2. Never change these formulas: stored jobs are compared by them."""

import functools
import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from pydantic import BaseModel, TypeAdapter

from ..job import JobFile, ModelIdentity, RowTask
from ..rows import Input
from .text_reader import TextReader

# The file leaves out an option that has this value. A new option may be added, with the value that turns it off.
_DEFAULTS: dict[str, Any] = {
    "max_tokens": None, "min_tokens": 0, "temperature": None, "top_p": None, "top_k": None, "min_p": None, "stop": (),
    "stop_token_ids": (), "ignore_eos": False, "repetition_penalty": None, "presence_penalty": 0,
    "frequency_penalty": 0, "logit_bias": None, "allowed_token_ids": None, "bad_words": (),
    "skip_special_tokens": True, "logprobs": False, "prompt_logprobs": False, "top_logprobs": 0, "truncate": False,
    "continue_final_message": False, "cache_salt": None, "adapter": None, "regex": None, "choices": None,
    "grammar": None, "tool_choice": None, "parallel_tool_calls": None, "max_reasoning_tokens": None,
    "template_kwargs": None, "schema": None, "tools": None,
}  # fmt: skip
_NUMERICS = ("device", "backend", "dtype", "quantization", "kv_dtype", "tensor_parallel")


class Format2:
    version = 2
    may_change_encoding = False  # whether a job may go on with its input in another encoding
    option_defaults: Mapping[str, Any] = _DEFAULTS
    # The options that this format records, under the `job_entry` that their fields declare.
    recorded_options: Mapping[str, tuple[str, ...]] = {
        "options": tuple(_DEFAULTS),
        "seed": ("seed",),
        "numerics": _NUMERICS,
        "model": ("revision", "gguf_file", "adapters", "tokenizer", "chat_template"),
        "max_context": ("max_context",),
    }

    def describe(self, rows: Input, model: ModelIdentity, task: RowTask, seed: int, date: str) -> JobFile:
        """Returns the job's file, but for the digest of its rows, which `extend` adds."""
        source, plan = rows.source, model.plan
        return {
            "headrace_job": self.version,
            "input": {
                "sha256": rows.sha256,
                "format": rows.format,
                "column": source.column,
                "chat": source.framing.chat,
                "keep_columns": source.keep_columns,
                "template": source.framing.template,
                "system": source.framing.system,
                "id_column": source.id_column,
                "encoding": rows.encoding,
                "rows": rows.count,
            },
            "model": model.name,
            "revision": model.revision,
            "fingerprints": _fingerprints(model),
            "adapters": self.adapter_digests(rows, model, task),
            "options": self._options(task),
            "seed": seed,
            "max_context": plan.max_context,
            "date": date,
            "numerics": {name: getattr(plan, name) for name in _NUMERICS} | {"device": plan.device.split(":")[0]},
        }

    def adapter_digests(self, rows: Input, model: ModelIdentity, task: RowTask) -> dict[str, str]:
        """Only the adapters that the job names count, so that loading another for other work does not stop it."""
        names = {task.params.adapter or "", *rows.adapters}  # "" is an adapter that was given as the model
        return {name: model.adapter_digests[name] for name in names if name in model.adapter_digests}

    def extend(self, job: JobFile, rows: Input) -> JobFile:
        """Returns the job's file, updated to cover all the rows that the input has."""
        extent = {"sha256": rows.sha256, "rows": rows.count, "rows_sha256": _rows_digest(rows, rows.count)}
        return job | {"input": job["input"] | extent}

    def has_only_grown(self, saved: JobFile, rows: Input) -> bool:
        """Returns whether the input starts with the rows that the saved job covers."""
        count = saved["input"]["rows"]
        return bool(count <= rows.count and _rows_digest(rows, count) == saved["input"]["rows_sha256"])

    def changed_rows(self, saved: JobFile, rows: Input) -> Iterator[int]:
        """Yields the index of each row that has changed in an input which `has_only_grown` accepts."""
        return iter(())

    def encoding(self, saved: JobFile, path: Path) -> str | None:
        """Returns the encoding to resume a CSV or plain text input in, or None to detect it."""
        return str(saved["input"]["encoding"])

    def misreading(self, rows: Input) -> str | None:
        """Describes how the release that wrote this format found other rows than the input has, if it did."""
        return None

    def _options(self, task: RowTask) -> dict[str, Any]:
        params = task.params
        changed = [name for name, default in _DEFAULTS.items() if getattr(params, name) != default]
        values = params.model_dump(mode="json", include=set(changed) - {"schema", "tools"})
        if params.schema is not None:
            values["schema"] = json.loads(json.dumps(self._schema(params.schema), default=str))
        if params.tools:
            tools = [{"type": "function", "function": self._function(tool)} for tool in params.tools]
            values["tools"] = json.loads(json.dumps(tools, default=str))
        options = {name: values[name] for name in changed if name in values}
        return options if task.embedding is None else options | {"embed": task.embedding}

    def _schema(self, given: Any) -> Any:
        if isinstance(given, str):
            return json.loads(given)
        if isinstance(given, Mapping):
            return _as_json(given)
        types = (given, *getattr(given, "__args__", ()))
        if any(isinstance(each, type) and issubclass(each, msgspec.Struct) for each in types):
            return msgspec.json.schema(given)
        return TypeAdapter(given).json_schema()

    def _function(self, tool: Any) -> Any:
        """Returns the `function` object of a tool's definition. Arguments that a partial has bound are left out."""
        if not callable(tool):
            return _as_json({key: value for key, value in tool.get("function", tool).items() if key != "type"})
        function, bound = tool, set[str]()
        while isinstance(function, functools.partial):
            bound |= function.keywords.keys()
            function = function.func
        parameters = TypeAdapter(tool if function is tool else _without(bound, tool, function.__module__)).json_schema()
        for field in parameters.get("properties", {}).values():
            field.pop("title", None)
        name = getattr(tool, "__name__", None) or getattr(function, "__name__", type(function).__name__)
        return {"name": str(name), "description": inspect.getdoc(function) or "", "parameters": parameters}


def _without(bound: set[str], tool: Any, module: str) -> Any:
    """Returns a stub with the tool's signature, less the bound parameters. String annotations resolve in `module`."""

    def stub() -> None: ...

    signature = inspect.signature(tool)
    left = [parameter for name, parameter in signature.parameters.items() if name not in bound]
    vars(stub)["__signature__"] = signature.replace(parameters=left)
    stub.__module__ = module
    stub.__annotations__ = {each.name: each.annotation for each in left if each.annotation is not each.empty}
    return stub


def _as_json(value: Any) -> Any:
    """Converts whatever objects a schema or a tool's definition holds to JSON's types."""
    if isinstance(value, str) or value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {_as_key(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, BaseModel):
        return _as_json(value.model_dump(exclude_none=True))
    for method in ("as_py", "to_pylist", "tolist"):  # Arrow, numpy, torch and pandas
        if hasattr(value, method) and not isinstance(value, type):
            return _as_json(getattr(value, method)())
    try:
        plain = msgspec.to_builtins(value, enc_hook=str)
    except (TypeError, RecursionError):
        return str(value)
    return str(value) if plain is value else _as_json(plain)


def _as_key(key: Any) -> Any:
    return key if isinstance(key, str) or type(key) in (bool, int, float) else str(key)


def _fingerprints(model: ModelIdentity) -> dict[str, str]:
    """Hashes the model's content, so that a job resumes wherever the model's files have moved."""
    parts = {
        "weights": model.weight_samples,
        "settings": [model.config, model.generation_config],
        "tokens": model.tokenizer.fast.get_vocab(),
        "chat templates": model.tokenizer.templates,
        "additional chat templates": model.tokenizer.additional_templates,
    }
    return {name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()}


def _rows_digest(rows: Input, count: int) -> str:
    digest = hashlib.sha256()
    for row in islice(_parquet_rows(rows) if rows.format == "parquet" else _text_rows(rows), count):
        digest.update(row)
    return digest.hexdigest()


def _text_rows(rows: Input) -> Iterator[bytes]:
    assert rows.encoding
    reader = TextReader(rows.source.path, rows.encoding)
    header = reader.header(rows.format, rows.source.prompt_columns[0])
    return (json.dumps([header.record.fields, each.fields]).encode() for each in reader.rows(rows.format, header))


def _parquet_rows(rows: Input) -> Iterator[bytes]:
    """Only the prompt's columns, the id and the kept columns count."""
    from .parquet_reader import ParquetReader

    source, reader = rows.source, ParquetReader(rows.source.path)
    used = [*source.prompt_columns, source.id_column or "id"]
    if not source.column and not source.framing.template:
        used.append("messages")
    if source.keep_columns:
        used += reader.schema.names if source.keep_columns is True else source.keep_columns
    keys = {name.strip().casefold() for name in used}
    columns = [name for name in reader.schema.names if name.strip().casefold() in keys]
    return (msgspec.json.encode(row, enc_hook=str) for row in reader.rows(columns))
