"""Replaces the weights of a running engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import HeadraceError, ModelError, describe
from ...kernels.ops import Recording
from ...models.new_weights import NewWeights, overlay
from ...models.source import ModelSource
from ..requests.ticket import Signal, wake_waiters
from ..runtime.loop import StepLoop
from ..runtime.sleep import Rest


@dataclass
class Pending:
    new: NewWeights | None  # until it has been applied
    error: Exception | None = None
    is_awaited: bool = True
    signal: Signal = field(default_factory=Signal)


class Updates:
    """`stage` runs on any thread, and `begin` between steps."""

    def __init__(
        self,
        loop: StepLoop,
        rest: Rest,
        source: ModelSource,
        record: Callable[[ModelSource], Recording],
        folder: Path | None,
    ) -> None:
        self.signals: set[Signal] = set()  # of those that are pending
        self.count = 0  # of those applied
        self._loop = loop
        self._rest = rest
        self._source = source
        self._record = record
        self._folder = folder
        self._in_use: dict[Path, NewWeights] = {}

    def digests(self) -> dict[str, str]:
        """Of each tensor that is no longer the checkpoint's."""
        in_use, tensors = self._in_use, self._source.tensors
        return {name: in_use[each.path].digests[each.offset] for name, each in tensors.items() if each.path in in_use}

    def stage(self, named_tensors: Any) -> Pending:
        source = self._source
        if source.stored_format:
            raise ModelError(
                f"{source.files.name} was published quantized ({source.stored_format}), so its weights can't be "
                "updated. Start from a float checkpoint, with quantization= if it should be small."
            )
        if not source.family:
            raise ModelError(f"{source.model_type} models run through transformers, where weights can't be updated.")
        try:
            new = NewWeights(named_tensors, self._folder)
        except OSError as error:
            raise ModelError(
                f"Nothing was updated, since the tensors could not be stored ({describe(error)}). Set swap_dir to a "
                "folder with room for them."
            ) from error
        self._tensors_after(new)
        return Pending(new)

    def _tensors_after(self, new: NewWeights) -> Any:
        tensors = overlay(self._source.with_tensors(self._source.tensors), new, self._record)
        if self._rest.changed_files() & {tensor.path for tensor in tensors.values()}:
            raise ModelError("Nothing was updated: the checkpoint's files have changed, so give every tensor.")
        return tensors

    def begin(self, pending: Pending) -> None:
        def finish() -> None:
            assert pending.new
            try:
                self._apply(pending.new)
            except HeadraceError as error:
                if not pending.is_awaited:  # nobody else would hear that the old weights are still being served
                    raise
                pending.error = error
            pending.new = None
            self.signals.discard(pending.signal)
            wake_waiters([pending.signal])

        self.signals.add(pending.signal)
        self._loop.after_begun(finish)

    def _apply(self, new: NewWeights) -> None:
        """If it can't even put the old weights back, it raises what ends the engine."""
        source, runner = self._source, self._loop.runner
        tensors = self._tensors_after(new)
        changed = {name for name, tensor in tensors.items() if tensor.path == new.path}
        try:
            runner.write_weights(tensors, changed)
        except Exception as error:
            if self._rest.changed_files():
                raise RuntimeError(
                    f"an update failed halfway ({describe(error)}), and the old files are gone"
                ) from error
            try:
                runner.write_weights(source.tensors, set(source.tensors))
            except Exception as second:
                raise RuntimeError(f"an update failed halfway, and so did undoing it ({describe(second)})") from error
            raise ModelError(f"The update failed, and the old weights are back ({describe(error)}).") from error
        paths = {tensor.path for tensor in tensors.values()}
        self._in_use = {path: each for path, each in (self._in_use | {new.path: new}).items() if path in paths}
        source.tensors = tensors
        self.count += 1
        self._rest.note_files()
        self._loop.scheduler.cache.pool.discard_idle()

    def close(self) -> None:
        self._in_use = {}
