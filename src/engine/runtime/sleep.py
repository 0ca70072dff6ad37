"""Puts an engine to sleep, and wakes it. Both run on the step thread, between steps."""

import contextlib
import gc
from pathlib import Path

from ...errors import InsufficientMemory, ModelError, describe
from ...kernels.memory import is_out_of_memory
from ...models.source import ModelSource
from ..devices.hardware import return_freed_memory
from .loop import StepLoop


def _stamps(source: ModelSource) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for path in {tensor.path for tensor in source.tensors.values()}:
        with contextlib.suppress(OSError):
            stamps[path] = path.stat().st_size, path.stat().st_mtime_ns
    return stamps


class Rest:
    """Weights that still equal their files are dropped. Others wait in host memory."""

    def __init__(self, loop: StepLoop, source: ModelSource) -> None:
        self._loop = loop
        self._source = source
        self.note_files()

    def note_files(self) -> None:
        """The weights are those that the files hold now."""
        self._stamps = _stamps(self._source)
        self._keeps_weights = False

    def changed_files(self) -> set[Path]:
        now = _stamps(self._source)
        return {path for path, stamp in self._stamps.items() if now.get(path) != stamp}

    def sleep(self) -> None:
        loop = self._loop
        if loop.asleep:
            return
        self._keeps_weights = bool(self.changed_files())
        loop.runner.sleep(self._keeps_weights)
        if loop.drafter and loop.drafter.model:
            loop.drafter.model.sleep()
        loop.asleep = True
        loop.scheduler.preempt_all()
        gc.collect()  # transformers' models refer to themselves
        return_freed_memory()

    def wake(self) -> None:
        loop, name = self._loop, self._source.files.name
        if not loop.asleep:
            return
        if not self._keeps_weights and self.changed_files():
            raise ModelError(f"The weight files of {name} changed while it slept. Restore them, or start a new engine.")
        try:
            loop.runner.wake()
        except Exception as error:
            if is_out_of_memory(error):
                raise InsufficientMemory(
                    f"Memory ran out while {name} woke ({describe(error)}). It is still asleep: free some, and wake it."
                ) from error
            raise ModelError(f"{name} could not wake ({describe(error)}). It is still asleep.") from error
        finally:
            return_freed_memory()
        if loop.drafter and loop.drafter.model:
            loop.drafter.model.wake()
        loop.scheduler.cache.pool.size = loop.runner.blocks_held
        loop.asleep = False
