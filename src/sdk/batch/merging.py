"""Joins the outputs of a job's shards. It reads them one at a time, and needs neither model nor input."""

import filecmp
import glob
import os
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ...errors import InvalidConfig
from ...keywords import TextOrPath
from ...params import SamplingParams
from ...results import BatchSummary
from ..framing import Framing
from .answers import Outcome, kept_as, usual_fields
from .identity import changes, reply_limit
from .job import JobFile, RowTask
from .ordered_store import OrderedStore
from .origins import is_glob
from .outputs import check_name, open_store
from .rows import Entry, Input, Row
from .source import Source
from .store import MISSING, Store, has_content, replacing

_LISTED = 10  # shards in one message


def merge_shards(inputs: Iterable[TextOrPath] | TextOrPath, output: TextOrPath) -> BatchSummary:
    started, target = time.monotonic(), open_store(Path(output))
    check_name(target.output)
    job, shards = _gather(_shard_paths(inputs, target.output))
    _check_formats(shards, target, job)
    _expect(target, job)
    _read_outcomes(shards, target, job)
    with closing(target):
        _publish(job, [store for store, _ in shards], target)
    seconds = time.monotonic() - started
    return BatchSummary(rows=target.rows, resumed=target.rows, generated_tokens=0, seconds=seconds, **target.tally)


def _shard_paths(inputs: Iterable[TextOrPath] | TextOrPath, output: Path) -> list[Path]:
    """A shard's other files stand for it, since a glob such as `shards/*` matches them too."""
    given = map(Path, [inputs] if isinstance(inputs, str | os.PathLike) else inputs)
    names = (name for path in given for name in (sorted(glob.glob(str(path))) if is_glob(path) else [str(path)]))
    paths = {
        path.resolve(): path for path in (Path(name.removesuffix(".job.rows").removesuffix(".job")) for name in names)
    }
    if (store := open_store(output)).job_path.is_file() and has_content(store.job_path):
        if "shard" in store.read_job().get("task", {}):
            raise InvalidConfig(f"{output} is a shard, which merging would overwrite. Choose another output.")
        paths.pop(output.resolve(), None)  # a glob matches the output of an earlier merge
    if not paths:
        raise InvalidConfig("No shard was given, or the glob matches none.")
    return list(paths.values())


def _gather(paths: list[Path]) -> tuple[JobFile, list[tuple[Store, int]]]:
    """Returns the file of the whole job, and each shard's store and `max_context`, in the shards' order."""
    found: dict[int, tuple[Store, int]] = {}
    job: JobFile = {}
    for path in paths:
        if path.is_dir():
            raise InvalidConfig(f"{path} is a folder. Give the shards in it, as in {path / '*'}.")
        store = open_store(path)
        if not store.job_path.is_file() or not has_content(store.job_path):
            state = f"is not a shard: it has no {store.job_path.name} beside it" if path.exists() else "is missing"
            raise InvalidConfig(f"{path} {state}.")
        own = store.read_job()
        if "shard" not in own.get("task", {}):
            raise InvalidConfig(f"{path} is not a shard. It is from another job, which was run without shard.")
        job = job or own
        _check_same_job(job, own, paths[0], path)
        number, count = own["task"]["shard"]
        if number in found:
            raise InvalidConfig(f"{found[number][0].output} and {path} are both shard {number}/{count}. Give only one.")
        _expect(store, own)
        found[number] = store, own["max_context"]
    if missing := [f"{number}/{count}" for number in range(count) if number not in found]:
        raise InvalidConfig(f"{len(missing):,} of the job's {count:,} shards are missing: {_some(missing)}.")
    task = {name: value for name, value in job["task"].items() if name != "shard"}
    shards = [found[number] for number in range(count)]
    return job | {"task": task, "max_context": max(context for _, context in shards)}, shards


def _some(names: list[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f", and {len(names) - _LISTED:,} more" if names[_LISTED:] else "")


def _check_same_job(job: JobFile, other: JobFile, first: Path, path: Path) -> None:
    def compared(each: JobFile) -> dict[str, Any]:
        reading = {name: value for name, value in each["input"].items() if name not in ("sha256", "encoding")}
        whole = {name: each[name] for name in ("headrace_job", "seed", "adapters")}
        return {**whole, **reading, **each["options"], **each["engine"], **each["task"], "shard": None}

    differences, advice = changes(compared(job), compared(other), compared(job) | compared(other)), ""
    if (count := other["task"]["shard"][1]) != job["task"]["shard"][1]:
        differences.append(f"the count of shards was {job['task']['shard'][1]} and is {count}")
    shared = job["fingerprints"].keys() & other["fingerprints"].keys()  # an engine may lack its vision encoder
    differences += [
        f"the model has other {name}"
        for name in sorted(shared)
        if job["fingerprints"][name] != other["fingerprints"][name]
    ]
    if job["row_checksums"] != other["row_checksums"]:
        differences.append("the input has other rows")
        advice = " If it was corrected or has grown, run every shard again on it. Each answers only what it lacks."
    if not differences and job["template_reads_date"] and job["survey"]["has_chats"] and job["date"] != other["date"]:
        differences = changes(job, other, ["date"])
        advice = (
            f" The chat template shows the date. Run it again into a new output with --date {job['date']}, or to "
            f"accept its rows, put that date in {path.name}.job."
        )
    if not differences:
        differences = changes(
            job["numerics"], other["numerics"], sorted(job["numerics"].keys() & other["numerics"].keys())
        )
        advice = f" To accept other rounding, remove what differs from the numerics in {path.name}.job."
    if differences:
        raise InvalidConfig(f"{path} is from another job than {first}: {'; '.join(differences)}.{advice}")


def _expect(store: Store, job: JobFile) -> None:
    options, task = dict(job["options"]), job["task"]
    embedding = options.pop("embed", None)
    labels, shard = (task.get(name) and tuple(task[name]) for name in ("labels", "shard"))
    own = RowTask(
        SamplingParams(**options), embedding, labels, "score_column" in task, task.get("n"), "token_ids" in task, shard
    )
    store.expect(own, job["input"]["rows"], bool(job["survey"]["openai_url"]))


def _check_formats(shards: list[tuple[Store, int]], target: Store, job: JobFile) -> None:
    """A table's cells don't say what types their values had, so only JSON Lines can become another format."""
    first = shards[0][0]
    if other := next((store for store, _ in shards if type(store) is not type(first)), None):
        raise InvalidConfig(f"{other.output} is in another format than {first.output}.")
    if isinstance(first, OrderedStore) and type(target) is not type(first):
        raise InvalidConfig(
            f"These shards merge only into their own format. End the output's name in {first.output.suffix}."
        )
    target.check_suits(bool(job["survey"]["openai_url"]))


def _read_outcomes(shards: list[tuple[Store, int]], target: Store, job: JobFile) -> None:
    """Counts every shard's rows as the target's, or raises InvalidConfig that names the unfinished shards."""
    unfinished = []
    for number, (store, context) in enumerate(shards):
        for position, outcome in store.outcomes():
            index, sample = store.layout.key(position)
            if target.states[at := target.layout.positions_of(index)[sample]] == MISSING:
                target.count(at, outcome)
                store.count(position, outcome)
            if context < job["max_context"] and _is_limited(outcome, context, job):
                raise InvalidConfig(
                    f"{store.output} ran with a max_context of {context:,}, and another shard with "
                    f"{job['max_context']:,}, which may change its row with index {index}. Run it again into a new "
                    "output with that max_context."
                )
        is_being_written = isinstance(store, OrderedStore) and (store.rows_path.exists() or not store.output.exists())
        if store.rows < store.layout.size or is_being_written:
            unfinished.append(
                f"{store.output} (shard {number}/{len(shards)}, {store.rows:,} of {store.layout.size:,} rows)"
            )
    if unfinished:
        raise InvalidConfig(
            f"These shards are unfinished: {_some(unfinished)}. Run each again, to the end of its rows."
        )


def _is_limited(outcome: Outcome, max_context: int, job: JobFile) -> bool:
    """Returns whether a longer context could have given this row another result."""
    if outcome.error is not None:
        return "max_context" in outcome.error or "the model takes" in outcome.error
    length = outcome.length
    if outcome.has_reasoning:  # its budget may have been a share of the room for the reply
        length = outcome.usage.get("prompt_tokens", 0) + reply_limit(job["options"].get("max_tokens"))
    return length >= max_context or bool(outcome.usage.get("truncated_tokens"))


def _publish(job: JobFile, shards: list[Store], target: Store) -> None:
    """Writes the output and its job file, with which it can be resumed or retried as one job."""
    output = target.output
    if has_content(target.rows_path) and target.rows_path != output:
        raise InvalidConfig(f"{output} belongs to an unfinished job. Choose another output.")
    target.lock()
    with tempfile.TemporaryDirectory(dir=output.resolve().parent, prefix=".merging-") as folder:
        _expect(draft := open_store(Path(folder, output.name)), job)
        lines = draft if type(draft) is type(shards[0]) else Store(draft.rows_path)
        _expect(lines, job)
        with replacing(lines.output, Path(folder, ".part")) as file:
            lines.join(shards, file)
        if lines is not draft:
            with closing(draft):
                draft.read_progress(lambda index, outcome: False)
                draft.open(_JoinedInput(lines, job))
                draft.finish()
            target.tally = draft.tally  # Parquet may have no type for a parsed value
        if not has_content(output):
            target.save_job(
                {name: value for name, value in job.items() if name not in ("survey", "template_reads_date")}
            )
            draft.output.replace(output.resolve())
        elif not filecmp.cmp(draft.output, output, shallow=False):
            raise InvalidConfig(f"{output} exists, and has other rows than these shards. Move it away first.")


class _JoinedInput(Input):
    """The ids and kept columns of a job's input, as its output in JSON Lines has them."""

    def __init__(self, lines: Store, job: JobFile) -> None:
        super().__init__(Source(lines.output, None, None, None, Framing(), False, None))
        self._lines = lines
        self.has_options, self.kept_names = job["survey"]["has_options"], job["survey"]["kept_columns"]
        self._kept_as = kept_as(self.kept_names, usual_fields(lines.task))

    @property
    def count(self) -> int:
        return self._lines.layout.input_rows

    def entries(self) -> Iterator[Entry]:
        samples = self._lines.layout.samples
        return (Entry("", row, 0) for position, _, row in self._lines.saved_rows() if position % samples == 0)

    def columns_of(self, entry: Entry) -> dict[str, Any]:
        return {name: entry.content[output] for name, output in self._kept_as.items() if output in entry.content}

    def rows(self, skipped: bytearray | None = None) -> Iterator[Row]:
        return (Row(index, "", each.content["id"], self.columns_of(each)) for index, each in enumerate(self.entries()))
