"""The one owner of the weights: what they are, where they are, and every change to them.

Once they are loaded, nothing depends on the checkpoint's files except waking and staging an update. Those read through
`CheckpointFile`, which gives the content that was loaded or raises. Each change happens whole or not at all.
"""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ...errors import InsufficientMemory, InvalidConfig, ModelError, describe, is_out_of_memory
from ...kernels.backend import Packed
from ...kernels.step import Limits
from ...kernels.weights import MAX_ADAPTERS
from ...models.checkpoints.tensor_files import CheckpointFile, FileChanged
from ...models.checkpoints.tensors import StoredTensor, release_buffers
from ...models.lora import Lora
from ...models.source import ModelSource
from ...models.vision.names import vision_name, vision_tensors
from ..devices.hardware import return_freed_memory
from ..devices.runner import Runner
from ..devices.vision import VisionRunner
from .adapters import Adapter, AdapterTable, VisionPart
from .spool import Spool
from .updates import NewWeights, Spooled, Stager


class PackedAdapter(NamedTuple):
    lora: Lora
    packed: Packed
    digest: str
    bytes: int
    vision: VisionPart
    vision_packed: Packed


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    finally:
        release_buffers()
        return_freed_memory()


def _first_values(tensors: dict[str, StoredTensor]) -> dict[str, str]:
    """Stored batch jobs are stamped with a digest of this, so it must never change."""
    return {
        name: tensor.read(slice(0, 1), slice(0, 256)).view(torch.uint8).numpy().tobytes().hex()
        for name, tensor in tensors.items()
        if all(tensor.shape)
    }


def _files_of(tensors: Iterable[StoredTensor]) -> set[CheckpointFile]:
    return {tensor.file for tensor in tensors if isinstance(tensor.file, CheckpointFile)}


def _tensors_of(spooled: dict[str, Spooled]) -> dict[str, StoredTensor]:
    return {name: each.tensor for name, each in spooled.items()}


class WeightStore:
    """`stage` and `pack_adapter` run on any thread. The other methods run on the step thread, between steps."""

    def __init__(
        self, source: ModelSource, runner: Runner, vision: VisionRunner | None, spool: Spool, adapters: AdapterTable
    ) -> None:
        self.version = 0  # every update raises it, and each adapter's
        self._versions = itertools.count(1)  # no two sets of weights, with or without an adapter, share one
        self.asleep = False
        self.adapters = adapters
        self._source = source
        self._runner = runner
        self._vision = vision
        self._runners = [runner, vision] if vision else [runner]
        if vision:
            source.used = source.used | vision.plan.recorded.used
        self._spooled: dict[str, Spooled] = {}  # the tensors that are read from the spool
        self._adapter_bytes: dict[Adapter, int] = {}
        self._is_on_host = False  # while asleep, the weights wait in host memory and not in their files
        # Of all multimodal wrappers, only Gemma 3's has always been sampled as its text model.
        is_text_sampled = source.model_type == "gemma3_text"
        self._first_values = _first_values(source.usual_names(source.stored) if is_text_sampled else source.stored)
        self._vision_first_values = _first_values(vision_tensors(source.stored) if vision and is_text_sampled else {})
        self._files = _files_of(source.tensors.values())  # those that waking reads
        if not source.family:  # transformers reads the config again too
            self._files.add(CheckpointFile(source.files.require("config.json")))
        is_updatable = source.family and not source.stored_format
        self._stager = Stager(source, [each.spec.recording for each in self._runners], spool) if is_updatable else None

    def samples(self) -> dict[str, str]:
        """Tells these weights from others: each tensor's first values, or its SHA-256 if it has been updated."""
        return self._first_values | self._stamps(of_vision=False)

    def identity(self) -> bytes:
        """Returns a digest of every byte that loading read, and of every update since."""
        return hashlib.blake2b(ascii([self._loaded_content, self.samples(), self.vision_samples()]).encode()).digest()

    def vision_samples(self) -> dict[str, str]:
        """Does the same for the vision encoder, whose updates don't count in `samples`."""
        return self._vision_first_values | self._stamps(of_vision=True)

    def _stamps(self, of_vision: bool) -> dict[str, str]:
        own = (each for name, each in self._spooled.items() if bool(vision_name(name)) == of_vision)
        return dict(each.stamp for each in own if each.stamp)

    def load(self, limits: Limits, swap_dir: Path | None, on_progress: Callable[[int], None]) -> None:
        with _reading():
            with self._loading_vision(on_progress):
                self._runner.load(limits, swap_dir, on_progress)
            for file in self._files:
                if not self._source.family:
                    file.read_through()
                file.check()  # the other tensor parallel ranks have opened it for themselves
        self._loaded_content = [file.content_digest() for file in sorted(self._files, key=lambda file: file.path.name)]

    @contextlib.contextmanager
    def _loading_vision(self, on_progress: Callable[[int], None]) -> Iterator[None]:
        """On a CPU the encoder loads beside the decoder, so that an application without images barely waits for it."""
        vision = self._vision
        if vision and vision.spec.device.type == "cpu":
            with ThreadPoolExecutor(1, "headrace-load") as thread:
                loading = thread.submit(vision.load, vision.plan.limits, None, on_progress)
                yield
                loading.result()
        else:
            if vision:  # a GPU's work belongs to this thread's stream
                vision.load(vision.plan.limits, None, on_progress)
            yield

    def _have_files_changed(self) -> bool:
        try:
            for file in self._files:
                file.check()
        except (FileChanged, OSError):
            return True
        return False

    def _sleep_all(self) -> None:
        for runner in self._runners:
            runner.sleep(keeps_weights=self._is_on_host)

    def _wake_all(self) -> None:
        for runner in self._runners:
            runner.wake()

    def _write_all(self, tensors: dict[str, StoredTensor], changed: set[str]) -> None:
        for runner in self._runners:
            runner.write_weights(tensors, changed)

    def sleep(self) -> None:
        """Frees the device. Weights that still equal their files are dropped, and others move to host memory.

        If this raises, the engine is still awake, but its KV cache may be empty.
        """
        self._is_on_host = self._have_files_changed()
        try:
            self._sleep_all()
        except Exception as error:
            self._wake_all()  # some ranks may have gone to sleep
            if is_out_of_memory(error):
                raise InsufficientMemory(
                    f"The files of {self._source.files.name} have changed, and host memory has no room for its weights "
                    f"({describe(error)}). It is still awake."
                ) from error
            raise
        self.asleep = True
        return_freed_memory()

    def wake(self) -> None:
        """If this raises, the engine is still asleep."""
        name = self._source.files.name
        # transformers' reads don't go through `CheckpointFile`, so its files are checked before and after them.
        unverified = () if self._source.family or self._is_on_host else self._files
        try:
            with _reading():
                for file in unverified:
                    file.check()
                self._wake_all()
                for file in unverified:
                    file.check()
        except Exception as error:
            self._sleep_all()  # some ranks may have woken
            if is_out_of_memory(error):
                raise InsufficientMemory(
                    f"Memory ran out while {name} woke ({describe(error)}). It is still asleep: free some, and wake it."
                ) from error
            if not self._is_on_host and (isinstance(error, FileChanged) or self._have_files_changed()):
                raise ModelError(
                    f"The files of {name} changed while it slept. Restore them, or start a new engine."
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
        if not self._stager:
            raise ModelError(f"{source.model_type} models run through transformers, where weights can't be updated.")
        return self._stager.stage(named_tensors, check_wanted)

    def update(self, new: NewWeights) -> None:
        """A ModelError leaves the old weights in place. Any other error means that they could not be put back."""
        assert self._stager
        source, vectors = self._source, self._stager.vectors
        # An update that was staged at the same time may have replaced some of the neighbours.
        spooled = new.neighbours | self._spooled | new.given
        current = {name: tensor for name, tensor in source.tensors.items() if name in source.used} | vectors
        old, tensors = (current | _tensors_of(each) for each in (self._spooled, spooled))
        with _reading():
            try:
                self._write_all(tensors, set(new.given))
            except Exception as error:
                try:
                    self._write_all(old, set(new.given))
                except Exception as second:
                    problem = f"an update failed halfway ({describe(error)}), and so did undoing it"
                    raise RuntimeError(f"{problem} ({describe(second)})") from error
                raise ModelError(f"The update failed, and the old weights are back ({describe(error)}).") from error
        self._spooled = spooled
        self._files = _files_of(tensor for name, tensor in tensors.items() if name not in vectors)
        source.tensors = tensors
        self.version = next(self._versions)
        for adapter in self._adapter_bytes:
            adapter.version = next(self._versions)

    @property
    def adapter_bytes(self) -> int:
        return sum(self._adapter_bytes.values())

    def pack_adapter(self, adapter: Lora | str | Module) -> PackedAdapter:
        """Reads an adapter into host memory, and changes nothing."""
        lora = adapter if isinstance(adapter, Lora) else self._source.open_adapter(adapter)
        spec = self._runner.spec
        size = spec.adapter_bytes(lora.ranks(spec.recording, self._source.files.name))
        vision, vision_packed = VisionPart(), {}
        if self._vision and lora.vision_tensors:
            try:
                part, spec = lora.for_vision(), self._vision.spec
                vision_size = spec.adapter_bytes(part.ranks(spec.recording, self._source.files.name))
                vision, vision_packed = VisionPart(part.digest()), self._vision.pack(part)
                size += vision_size
            except ModelError as error:
                vision = VisionPart(problem=str(error))
        return PackedAdapter(lora, self._runner.pack(lora), lora.digest(), size, vision, vision_packed)

    def check_may_add(self, name: str, replace: bool) -> None:
        if name in self.adapters.digests() and not replace:
            raise InvalidConfig(f"An adapter named {name!r} is loaded. Pass replace=True, or choose another name.")
        if len(self._adapter_bytes) >= MAX_ADAPTERS:
            raise InvalidConfig(f"At most {MAX_ADAPTERS} adapters can be loaded at once. Unload one.")

    def add_adapter(self, name: str, adapter: PackedAdapter, on_idle: Callable[[Adapter], None]) -> None:
        """`on_idle` is for the adapter that this one replaces, if any."""
        taken = {each.slot for each in self._adapter_bytes}
        slot = next(slot for slot in itertools.count(1) if slot not in taken)
        try:
            self._runner.set_adapter(slot, adapter.lora, adapter.packed)
            if self._vision:
                self._vision.set_adapter(slot, None, adapter.vision_packed)
        except Exception as error:
            self._clear_slot(slot)
            if is_out_of_memory(error):
                raise InsufficientMemory(
                    f"Memory ran out while {adapter.lora.name} loaded ({describe(error)})."
                ) from error
            raise
        added = Adapter(slot, adapter.digest, next(self._versions), adapter.vision)
        self._adapter_bytes[added] = adapter.bytes
        self.adapters.add(name, added, on_idle)

    def remove_adapter(self, adapter: Adapter) -> None:
        """The adapter must have been withdrawn from the table, and have no users left."""
        del self._adapter_bytes[adapter]
        self._clear_slot(adapter.slot)

    def _clear_slot(self, slot: int) -> None:
        for runner in self._runners:
            runner.set_adapter(slot, None)
