"""Checks a trainer's tensors and copies them to the spool, so that applying them depends on no other file."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ...errors import InvalidRequest, ModelError, describe
from ...kernels.ops import Embed
from ...kernels.recording import Recording
from ...kernels.weights import Matrix
from ...models.checkpoints.stored import FLOATS
from ...models.checkpoints.tensor_files import CheckpointFile, FileChanged
from ...models.checkpoints.tensors import StoredTensor
from ...models.source import ModelSource
from ...models.vision.names import vision_name
from ...models.wrappers import text_name
from .names import TensorNames, unwrapped
from .spool import Lease, Spool

_HEAD = "lm_head.weight"
_MOST_HELD_ELEMENTS = 2**17
_ROWS_AT_ONCE = 1024


class Spooled(NamedTuple):
    tensor: StoredTensor
    lease: Lease
    stamp: tuple[str, str] | None = None  # the name and SHA-256 of the trainer's tensor, as batch jobs store them


class NewWeights(NamedTuple):
    """Both mappings are by the model's names."""

    given: dict[str, Spooled]
    neighbours: dict[str, Spooled]  # the checkpoint's tensors that share a fused matrix with a given one


def _pairs(named_tensors: Any) -> Iterator[tuple[str, Tensor]]:
    try:
        for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            match pair:
                case (str() as name, Tensor() as tensor) if hasattr(tensor, "full_tensor"):
                    # Gathering is a collective, which would hang unless the trainer's other ranks joined it.
                    raise TypeError(f"{name} is a DTensor, so pass its full_tensor()")
                case (str() as name, Tensor() as tensor):
                    yield name, tensor.detach().cpu().contiguous()
                case (str() as name, numpy.ndarray() as array):
                    yield name, torch.from_numpy(array.copy())
                case (name, value):
                    raise TypeError(f"it got a {type(name).__name__} and a {type(value).__name__}")
                case _:
                    raise TypeError(f"it got a {type(pair).__name__}")
    except Exception as error:  # only the caller's own iterator and tensors can raise here
        raise InvalidRequest(
            f"update_weights takes (name, tensor) pairs, as state_dict().items() gives them ({describe(error)})."
        ) from error


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _in_memory(tensor: StoredTensor) -> StoredTensor:
    return replace(tensor, load=partial(torch.clone, tensor.read().reshape(tensor.shape)))


def _are_equal(one: Spooled, other: Spooled) -> bool:
    bands = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, one.tensor.shape[0], _ROWS_AT_ONCE))
    return all(one.tensor.read(band).float().equal(other.tensor.read(band).float()) for band in bands)


class Stager:
    """Make this before the weights are loaded, while their files can be trusted. Any thread may then call `stage`."""

    def __init__(self, source: ModelSource, recordings: list[Recording], spool: Spool) -> None:
        """The first recording is the decoder's."""
        self._source = source
        self._spool = spool
        self._checkpoint = used = {name: tensor for name, tensor in source.tensors.items() if name in source.used}

        def names_in(matrix: Matrix) -> list[str]:
            return [each.layer if each.layer in used else f"{each.layer}.weight" for each in matrix.origins]

        groups = {frozenset(names_in(matrix)) for recording in recordings for matrix in recording.parts(Matrix)}
        self._fused = [group for group in groups if len(group) > 1]
        # Every update reads all the norms and biases again, so they are kept in memory.
        self.vectors = {
            name: _in_memory(used[name])
            for name in used.keys() - frozenset().union(*groups)
            if name.endswith("bias") or vision_name(name) or math.prod(used[name].shape) <= _MOST_HELD_ELEMENTS
        }
        self._table = names_in(next(op for op in recordings[0].ops if isinstance(op, Embed)).table)[0]
        self._latest_table: Spooled | None = None  # of an update that may still be waiting to be applied
        if _HEAD in used and self._table != _HEAD:  # an update that makes the two equal must not tie them
            source.config.fields["tie_word_embeddings"] = False
        self._is_tied = bool(source.config.get("tie_word_embeddings")) and not source.is_encoder

    @cached_property
    def _names(self) -> TensorNames:
        source = self._source
        aliases = {_HEAD: self._table, "embed_tokens.weight": self._table} if self._is_tied else {}
        # A SentenceTransformer numbers its modules. The dense ones follow the transformer and its pooling.
        for number, layer in enumerate(source.pooling.dense if source.pooling else (), start=2):
            own = [name for name in source.module_tensors if name.startswith(f"{layer.folder}.")]
            aliases |= {f"{number}{name.removeprefix(layer.folder)}": name for name in own}
        return TensorNames(self._checkpoint, source.stored, aliases)

    def stage(self, named_tensors: Any, check_wanted: Callable[[], None]) -> NewWeights:
        """`check_wanted` raises if the caller has given up."""
        given: dict[str, Spooled] = {}
        head: Spooled | None = None
        is_empty, may_be_untied = True, False
        for own_name, tensor in _pairs(named_tensors):
            check_wanted()
            name, is_empty = unwrapped(own_name), False
            if self._is_tied and text_name(name) == _HEAD:
                (head,) = self._take(name, tensor, [self._table])
            elif targets := self._names.find(name):
                if not given.keys().isdisjoint(targets):
                    raise InvalidRequest(f"update_weights got {name} twice.")
                given.update(zip(targets, self._take(name, tensor, targets)))
                may_be_untied |= self._is_tied and self._table in targets and ".modules_to_save." in own_name
        if is_empty:
            raise InvalidRequest("update_weights got no tensors.")
        if may_be_untied and not head:
            # Whether PEFT's head follows the copy or the original, named_parameters() lists the same tensors.
            raise ModelError(
                f"Nothing was updated: this model's {_HEAD} is tied to its embeddings, and PEFT's modules_to_save "
                "unties them unless ensure_weight_tying=True. Train with that, and give the head in the same call, as "
                "state_dict() does."
            )
        try:
            if head:
                self._tie(head, given)
            new = NewWeights(given, {name: self._copy(name) for name in self._neighbours(given)})
        except FileChanged as error:
            raise ModelError(
                f"Nothing was updated, since this update needs other tensors from the checkpoint, and {error} Give "
                "the tensors of a whole layer in one call, and a tied LM head with its embeddings."
            ) from error
        self._latest_table = given.get(self._table, self._latest_table)
        return new

    def _take(self, name: str, tensor: Tensor, targets: list[str]) -> list[Spooled]:
        """Several targets are parts that transformers joins into one tensor, such as the experts' layers."""
        part = self._checkpoint[targets[0]].shape
        expected = (len(targets) * part[0], *part[1:]) if targets[1:] else part
        if len(part) == 2 and name.endswith("_proj"):
            layers = 2 if name.endswith("gate_up_proj") else 1
            expected = len(targets) // layers, layers * part[0], part[1]
        if tensor.dtype not in FLOATS:
            raise ModelError(f"Nothing was updated, since {name} is {tensor.dtype}, and not of 16 to 64 float bits.")
        if not tensor.isfinite().all():
            raise ModelError(f"Nothing was updated, since {name} has values that are NaN or infinite.")
        # Stored batch jobs have these names, so they must never change.
        keeps_name = text_name(name).startswith("model.") and not (self._source.is_encoder or vision_name(name))
        stamp = text_name(name) if keeps_name else targets[0], hashlib.sha256(_bytes(tensor)).hexdigest()
        if ".experts." in name and tensor.ndim == 3 and tensor.shape != expected == tensor.mT.shape:
            tensor = tensor.mT.contiguous()  # Qwen3-VL's experts are published transposed
        if tensor.shape != expected:
            raise ModelError(
                f"Nothing was updated, since {name} has shape {list(tensor.shape)}, and the model's has "
                f"{list(expected)}. A trainer that shards its parameters must gather them first."
            )
        whole = self._write(tensor.view(len(targets), *part))
        return [Spooled(whole.tensor.entry(index), whole.lease, stamp) for index in range(len(targets))]

    def _write(self, tensor: Tensor) -> Spooled:
        try:
            lease = self._spool.write(_bytes(tensor))
        except OSError as error:
            raise ModelError(
                f"Nothing was updated, since the tensors could not be stored ({describe(error)}). Set swap_dir to a "
                "folder with room for them."
            ) from error
        return Spooled(StoredTensor(lease.region, tensor.dtype, tuple(tensor.shape)), lease)

    def _tie(self, head: Spooled, given: dict[str, Spooled]) -> None:
        """A tied LM head must equal the embeddings. It stands for them where they are saved under its name."""
        table = self._table
        if table not in given and (table == _HEAD or self._checkpoint.keys() - given.keys() == {table}):
            given[table] = head
        elif not _are_equal(head, given.get(table) or self._latest_table or self._copy(table)):
            raise ModelError(
                f"Nothing was updated: this model's {_HEAD} is tied to its embeddings, and these differ. Give the "
                "embeddings first, or in the same call."
            )

    def _neighbours(self, given: dict[str, Spooled]) -> list[str]:
        needed = {name for group in self._fused if not given.keys().isdisjoint(group) for name in group}
        if self._table == _HEAD:  # recording the model reads it
            needed.add(_HEAD)
        current = self._source.tensors
        return [name for name in needed - given.keys() if isinstance(current[name].file, CheckpointFile)]

    def _copy(self, name: str) -> Spooled:
        """Copies one of the checkpoint's own tensors."""
        tensor = self._checkpoint[name]
        assert isinstance(tensor.file, CheckpointFile)
        tensor.file.check()
        values = tensor.read()
        tensor.file.check()
        return self._write(values.view(tensor.shape))
