"""Job format 4, as its differences from format 3. Never change these formulas: stored jobs are compared by them."""

from dataclasses import replace

from ..job import JobFile, ModelIdentity, RowTask
from ..rows import Input
from .format_3 import Format3


class Format4(Format3):
    """Nothing in the job's file depends on the CPU that wrote it."""

    version = 4

    def describe(self, rows: Input, model: ModelIdentity, task: RowTask, seed: int, date: str) -> JobFile:
        # A GGUF file's A_log is a logarithm that torch takes, whose last bit may differ between CPUs.
        samples = model.weight_samples.items()
        kept = {name: sample for name, sample in samples if not (model.is_gguf and name.endswith("A_log"))}
        return super().describe(rows, replace(model, weight_samples=kept), task, seed, date)
