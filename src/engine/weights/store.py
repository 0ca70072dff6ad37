"""The one owner of the weights: what they are, where they are, and every change to them.

Once they are loaded, nothing depends on the checkpoint's files except waking and updating. Those read through
`CheckpointFile`, which gives the content that was loaded or raises. Each change happens whole or not at all.
"""

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...errors import InsufficientMemory, InvalidConfig, ModelError, describe
from ...kernels.backend import Packed
from ...kernels.memory import is_out_of_memory
from ...kernels.ops import Recording
from ...kernels.step import Limits
from ...kernels.weights import MAX_ADAPTERS
from ...models.checkpoints.tensor_files import CheckpointFile, FileChanged
from ...models.checkpoints.tensors import StoredTensor, release_buffers
from ...models.lora import Lora
from ...models.source import ModelSource
from ..devices.hardware import return_freed_memory
from ..devices.runner import Runner
from .adapters import Adapter, AdapterTable
from .spool import Lease, Spool
from .updates import NewWeights, overlay


class PackedAdapter(NamedTuple):
    lora: Lora
    packed: Packed
    digest: str
    bytes: int


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    finally:
        release_buffers()
        return_freed_memory()


def _first_values(source: ModelSource) -> dict[str, str]:
    """Stored batch jobs are stamped with a digest of this, so it must never change."""
    # Of all multimodal wrappers, only Gemma 3's has always been read as its text model.
    tensors = source.usual_names(source.stored) if source.model_type == "gemma3_text" else source.stored
    return {
        name: tensor.read(slice(0, 1), slice(0, 256)).view(torch.uint8).numpy().tobytes().hex()
        for name, tensor in tensors.items()
        if all(tensor.shape)
    }


class WeightStore:
    """`stage` and `pack_adapter` run on any thread. The other methods run on the step thread, between steps.

    `record` makes the first rank's recording of the model over other tensors.
    """

    def __init__(
        self,
        source: ModelSource,
        runner: Runner,
        record: Callable[[ModelSource], Recording],
        spool: Spool,
        adapters: AdapterTable,
    ) -> None:
        self.version = 0  # every update raises it
        self.asleep = False
        self.adapters = adapters
        self._source = source
        self._runner = runner
        self._record = record
        self._spool = spool
        self._updated: dict[object, tuple[Lease, str]] = {}  # the updates' tensors that are in use, as in `NewWeights`
        self._adapter_bytes: dict[int, int] = {}  # by slot
        self._is_on_host = False  # while asleep, the weights wait in host memory and not in their files
        self._first_values = _first_values(source)
        self._updated_digests: dict[str, str] = {}

    def samples(self) -> dict[str, str]:
        """Tells these weights from others: each tensor's first values, or its SHA-256 if it has been updated."""
        return self._first_values | self._updated_digests

    def load(self, limits: Limits, swap_dir: Path | None, on_progress: Callable[[int], None]) -> None:
        with _reading():
            self._runner.load(limits, swap_dir, on_progress)
            self._check_files_that_transformers_reads()

    def _changed_files(self, tensors: dict[str, StoredTensor]) -> list[CheckpointFile]:
        files = {tensor.file for tensor in tensors.values()}
        return [file for file in files if isinstance(file, CheckpointFile) and not file.looks_unchanged]

    def _check_files_that_transformers_reads(self) -> None:
        """Its reads don't go through `CheckpointFile`, so only the files' sizes and times can vouch for them."""
        if not self._source.family and not self._is_on_host:
            for file in self._changed_files(self._source.tensors):
                raise file.changed()

    def sleep(self) -> None:
        """Frees the device. Weights that still equal their files are dropped, and others move to host memory."""
        self._is_on_host = bool(self._changed_files(self._source.tensors))
        self._runner.sleep(keeps_weights=self._is_on_host)
        self.asleep = True
        gc.collect()  # transformers' models refer to themselves
        return_freed_memory()

    def wake(self) -> None:
        """If this raises, the engine is still asleep."""
        name = self._source.files.name
        try:
            with _reading():
                self._check_files_that_transformers_reads()
                self._runner.wake()
                self._check_files_that_transformers_reads()
        except Exception as error:
            self._runner.sleep(keeps_weights=self._is_on_host)  # some ranks may have woken
            if is_out_of_memory(error):
                raise InsufficientMemory(
                    f"Memory ran out while {name} woke ({describe(error)}). It is still asleep: free some, and wake it."
                ) from error
            if not self._is_on_host and (isinstance(error, FileChanged) or self._changed_files(self._source.tensors)):
                raise ModelError(
                    f"The weight files of {name} changed while it slept. Restore them, or start a new engine."
                ) from error
            raise ModelError(f"{name} could not wake ({describe(error)}). It is still asleep.") from error
        self.asleep = False

    def stage(self, named_tensors: Any, check_wanted: Callable[[], None]) -> NewWeights:
        """Copies and checks the tensors of an update, and changes nothing."""
        source = self._source
        if source.stored_format:
            raise ModelError(
                f"{source.files.name} was published quantized ({source.stored_format}), so its weights can't be "
                "updated. Start from a float checkpoint, with quantization= if it should be small."
            )
        if not source.family:
            raise ModelError(f"{source.model_type} models run through transformers, where weights can't be updated.")
        try:
            new = NewWeights(named_tensors, self._spool, check_wanted)
        except OSError as error:
            raise ModelError(
                f"Nothing was updated, since the tensors could not be stored ({describe(error)}). Set swap_dir to a "
                "folder with room for them."
            ) from error
        self._tensors_after(new)
        return new

    def _tensors_after(self, new: NewWeights) -> dict[str, StoredTensor]:
        tensors = overlay(self._source.with_tensors(self._source.tensors), new, self._record)
        if self._changed_files(tensors):
            raise ModelError("Nothing was updated: the checkpoint's files have changed, so give every tensor.")
        return tensors

    def update(self, new: NewWeights) -> None:
        """A ModelError leaves the old weights in place. Any other error means that they could not be put back."""
        old, tensors = self._source.tensors, self._tensors_after(new)
        changed = {name for name, tensor in tensors.items() if tensor.file in new.stored}
        with _reading():
            try:
                self._runner.write_weights(tensors, changed)
            except Exception as error:
                try:
                    self._runner.write_weights(old, set(old))
                except Exception as second:
                    problem = f"an update failed halfway ({describe(error)}), and so did undoing it"
                    raise RuntimeError(f"{problem} ({describe(second)})") from error
                raise ModelError(f"The update failed, and the old weights are back ({describe(error)}).") from error
        stored = self._updated | new.stored
        updated = {name: tensor.file for name, tensor in tensors.items() if tensor.file in stored}
        self._updated = {file: stored[file] for file in updated.values()}
        self._updated_digests = {name: stored[file][1] for name, file in updated.items()}
        self._source.tensors = tensors
        self._is_on_host = False
        self.version += 1

    @property
    def adapter_bytes(self) -> int:
        return sum(self._adapter_bytes.values())

    def pack_adapter(self, adapter: Lora | str) -> PackedAdapter:
        """Reads an adapter into host memory, and changes nothing."""
        lora = self._source.open_adapter(adapter) if isinstance(adapter, str) else adapter
        spec = self._runner.spec
        size = spec.adapter_bytes(lora.ranks(spec.recording, self._source.files.name))
        return PackedAdapter(lora, self._runner.pack(lora), lora.digest(), size)

    def check_may_add(self, name: str) -> None:
        if name in self.adapters.digests():
            raise InvalidConfig(f"An adapter named {name!r} is loaded. Unload it first, or choose another name.")
        if len(self._adapter_bytes) >= MAX_ADAPTERS:
            raise InvalidConfig(f"At most {MAX_ADAPTERS} adapters can be loaded at once. Unload one.")

    def add_adapter(self, name: str, adapter: PackedAdapter) -> None:
        slot = next(slot for slot in itertools.count(1) if slot not in self._adapter_bytes)
        try:
            self._runner.set_adapter(slot, adapter.lora, adapter.packed)
        except Exception as error:
            self._runner.set_adapter(slot, None)
            if is_out_of_memory(error):
                raise InsufficientMemory(
                    f"Memory ran out while {adapter.lora.name} loaded ({describe(error)})."
                ) from error
            raise
        self._adapter_bytes[slot] = adapter.bytes
        self.adapters.add(name, Adapter(slot, adapter.digest))

    def remove_adapter(self, adapter: Adapter) -> None:
        """The adapter must have been withdrawn from the table, and have no users left."""
        del self._adapter_bytes[adapter.slot]
        self._runner.set_adapter(adapter.slot, None)
