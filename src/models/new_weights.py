"""Tensors from a trainer, as a checkpoint that overlays the one being served.

They are written to a file as they come. So they are a snapshot that takes no memory, every rank can read them, and
sleeping or undoing a failed update has something to read again.
"""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InvalidRequest, ModelError
from ..kernels.ops import Recording
from ..kernels.weights import Matrix, Vector
from .checkpoints.tensors import StoredTensor
from .source import ModelSource

_HEAD = "lm_head.weight"
_WRAPPED = re.compile(r"^(?:module\.|_orig_mod\.)+")  # by DistributedDataParallel or torch.compile
_UNREAD = re.compile(r"^(mtp|pooler|cls|lm_head|score)\.|position_ids$|vis(ion|ual)|audio|projector")


class NewWeights:
    """Its file goes when it does."""

    def __init__(self, named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor], folder: Path | None) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="headrace-weights-", dir=folder)  # noqa: SIM115
        self.path = Path(self._file.name)
        self.tensors: dict[str, StoredTensor] = {}
        self.digests: dict[int, str] = {}  # by offset
        for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            self._add(pair)
        self._file.flush()
        if not self.tensors:
            raise InvalidRequest("update_weights got no tensors.")

    def _add(self, pair: Any) -> None:
        match pair:
            case (str() as name, Tensor() as tensor) if not tensor.is_meta:
                name = _WRAPPED.sub("", name)
            case _:
                raise InvalidRequest("update_weights takes (name, tensor) pairs, as state_dict().items() gives them.")
        if name in self.tensors:
            raise InvalidRequest(f"update_weights got {name} twice.")
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise ModelError(f"Nothing was updated, since {name} has values that are NaN or infinite.")
        data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        offset = self._file.tell()
        self._file.write(data.data)
        self.tensors[name] = StoredTensor(self.path, tensor.dtype, tuple(tensor.shape), offset)
        self.digests[offset] = hashlib.sha256(data.data).hexdigest()


def overlay(
    source: ModelSource, new: NewWeights, record: Callable[[ModelSource], Recording]
) -> dict[str, StoredTensor]:
    """The model's tensors afterwards. Some of them may be given under the checkpoint's names, or all under any.

    transformers renames and stacks some as it loads them, which is why the two can differ.
    """
    expected, used = _outline(record(source)), source.used
    given = source.usual_names(new.tensors)
    if _HEAD in new.tensors:
        given[_HEAD] = new.tensors[_HEAD]
    if "wte.weight" in used:  # GPT-2 was published without the prefix that transformers gives it
        given = {name.removeprefix("transformer."): tensor for name, tensor in given.items()}
    lost = new.digests.keys() - {tensor.offset for tensor in given.values()}
    strangers = [name for name, tensor in new.tensors.items() if tensor.offset in lost and not _UNREAD.search(name)]
    renamed = [name for name in given if name not in source.tensors and not _UNREAD.search(name)]
    kept = {name: tensor for name, tensor in source.tensors.items() if name in used}
    if renamed:
        kept = {name: tensor for name, tensor in kept.items() if name in source.module_tensors}
    trial = source.with_tensors(kept | given)
    try:
        outline = _outline(record(trial))
    except ModelError as error:
        problem = f"it has no {renamed[0]}" if renamed and "lack" in str(error) else _without_files(error, new)
        raise ModelError(f"Nothing was updated, since the tensors are not this model's: {problem}.") from error
    strangers += [name for name in renamed if name not in trial.used and not trial.is_spare(name)]
    if strangers:
        raise ModelError(f"Nothing was updated, since the model has no {strangers[0]}.")
    if outline != expected:
        raise ModelError(
            f"Nothing was updated: this model's {_HEAD} is tied to its embedding, or is not, unlike these."
        )
    return {name: tensor for name, tensor in trial.tensors.items() if name in trial.used}


def _without_files(error: ModelError, new: NewWeights) -> str:
    return str(error).replace(f" in {new.path}", "").partition(". ")[0]


def _outline(recording: Recording) -> list[object]:
    matrices = [(each.rows, each.columns, each.encoding, each.gated) for each in recording.parts(Matrix)]
    return [*matrices, *(vector.size for vector in recording.parts(Vector))]
