"""Takes tensors from a trainer, and lays them over the checkpoint that is being served."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import InvalidRequest, ModelError, describe
from ...kernels.ops import Recording
from ...kernels.weights import Matrix, Vector
from ...models.checkpoints.tensors import StoredTensor
from ...models.source import ModelSource
from .spool import Lease, Spool

_HEAD = "lm_head.weight"
_WRAPPED = re.compile(r"^(?:module\.|_orig_mod\.)+")  # by DistributedDataParallel or torch.compile
_UNREAD = re.compile(r"^(mtp|pooler|cls|lm_head|score)\.|position_ids$|vis(ion|ual)|audio|projector")


def _pairs(named_tensors: Any) -> Iterator[tuple[str, Tensor]]:
    try:
        for pair in named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors:
            match pair:
                case (str() as name, Tensor() as tensor) if not tensor.is_meta:
                    yield _WRAPPED.sub("", name), tensor.detach().cpu().contiguous()
                case _:
                    raise TypeError(f"it got a {type(pair).__name__}")
    except Exception as error:  # only the caller's own iterator and tensors can raise here
        raise InvalidRequest(
            f"update_weights takes (name, tensor) pairs, as state_dict().items() gives them ({describe(error)})."
        ) from error


class NewWeights:
    """The tensors of one update, copied to the spool. `check_wanted` raises if the caller has given up."""

    def __init__(self, named_tensors: Any, spool: Spool, check_wanted: Callable[[], None]) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self.stored: dict[object, tuple[Lease, str]] = {}  # each tensor's lease and SHA-256, by its `file`
        for name, tensor in _pairs(named_tensors):
            check_wanted()
            if name in self.tensors:
                raise InvalidRequest(f"update_weights got {name} twice.")
            if tensor.is_floating_point() and not tensor.isfinite().all():
                raise ModelError(f"Nothing was updated, since {name} has values that are NaN or infinite.")
            data = tensor.reshape(-1).view(torch.uint8).numpy().data
            lease = spool.write(data)
            self.tensors[name] = StoredTensor(lease.region, tensor.dtype, tuple(tensor.shape))
            self.stored[lease.region] = lease, hashlib.sha256(data).hexdigest()
        if not self.tensors:
            raise InvalidRequest("update_weights got no tensors.")


def overlay(
    source: ModelSource, new: NewWeights, record: Callable[[ModelSource], Recording]
) -> dict[str, StoredTensor]:
    """Returns the model's tensors after the update.

    transformers renames and stacks some tensors as it loads them, so a trainer's names may not be the checkpoint's.
    A partial update must use the checkpoint's names. A whole one may use either.
    """
    expected, used = _outline(record(source)), source.used
    given = source.usual_names(new.tensors)
    if _HEAD in new.tensors:
        given[_HEAD] = new.tensors[_HEAD]
    if "wte.weight" in used:  # GPT-2 was published without the prefix that transformers gives it
        given = {name.removeprefix("transformer."): tensor for name, tensor in given.items()}
    lost = new.stored.keys() - {tensor.file for tensor in given.values()}
    strangers = [name for name, tensor in new.tensors.items() if tensor.file in lost and not _UNREAD.search(name)]
    renamed = [name for name in given if name not in source.tensors and not _UNREAD.search(name)]
    kept = {name: tensor for name, tensor in source.tensors.items() if name in used}
    if renamed:
        kept = {name: tensor for name, tensor in kept.items() if name in source.module_tensors}
    trial = source.with_tensors(kept | given)
    try:
        outline = _outline(record(trial))
    except ModelError as error:
        problem = f"it has no {renamed[0]}" if renamed and "lack" in str(error) else str(error).partition(". ")[0]
        raise ModelError(f"Nothing was updated, since the tensors are not this model's: {problem}.") from error
    strangers += [name for name in renamed if name not in trial.used and not trial.is_spare(name)]
    if strangers:
        raise ModelError(f"Nothing was updated, since the model has no {strangers[0]}.")
    if outline != expected:
        raise ModelError(
            f"Nothing was updated: this model's {_HEAD} is tied to its embedding, or is not, unlike these."
        )
    return {name: tensor for name, tensor in trial.tensors.items() if name in trial.used}


def _outline(recording: Recording) -> list[object]:
    matrices = [(each.rows, each.columns, each.encoding, each.gated) for each in recording.parts(Matrix)]
    return [*matrices, *(vector.size for vector in recording.parts(Vector))]
