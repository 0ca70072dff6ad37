"""Reads and checks a PEFT LoRA adapter, and matches its layers to a recording's matrices."""

import hashlib
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError
from ..kernels.recording import Recording
from ..kernels.weights import Matrix, Origin, Update
from .checkpoints.stored import FLOATS
from .checkpoints.tensors import StoredTensor, open_file
from .config import ModelConfig
from .files import ModelFiles, read_json
from .vision.names import vision_name

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_UNIMPLEMENTED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole layers of its own",
    "lora_bias": "biases of its own",
    "trainable_token_indices": "trained tokens",
    "target_parameters": "updates to experts",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QALoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# These settings only affect training, or say what the tensors' names and shapes show. Those after
# velora_config are not PEFT's own, and come from trainers such as ms-swift and Unsloth.
_HARMLESS = """
    r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out ensure_weight_tying
    task_type auto_mapping peft_version inference_mode merge_weights runtime_config megatron_config megatron_core
    lora_dropout qalora_group_size astra_config corda_config eva_config loftq_config lora_ga_config monteclora_config
    velora_config lora_dtype lorap_lr_ratio lorap_emb_lr loraplus_lr_ratio loraplus_lr_embedding max_seq_length
    use_gradient_checkpointing random_state
"""
_KEEPS_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")  # values of init_lora_weights
_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_NOT_RUN = re.compile(r"vis(ion|ual)|audio|multi_modal|(^|\.)mtp\.")
_FOR_TRAINING = re.compile(r"\.lora_(velora|monteclora)_")
_TABLE = re.compile(r"(^|\.)(embed_tokens|(word_|tok_)?embeddings|wte)\.weight$")
_HEADS_NOT_RUN = re.compile(r"pooler\.dense$|vision_(tower|model)\.head\.")  # BERT's and SigLIP's
_HEAD = "lm_head.weight"
_COMPARED_ROWS = 1024


class _Pair(NamedTuple):
    name: str
    down: StoredTensor
    up: StoredTensor
    scale: float

    @property
    def rank(self) -> int:
        return self.down.shape[0]


def _bare_name(layer: str) -> str:
    """Returns a layer's name without the prefixes that transformers' model classes add."""
    if own := vision_name(layer):
        return own
    numbered = re.search(r"(?:^|\.)(?:layers?|h)\.(\d+\..*)", layer)
    return numbered[1] if numbered else layer.rpartition(".")[2]


@dataclass
class Lora:
    name: str
    base: str
    revision: str | None  # the base's
    pairs: dict[str, _Pair]  # by the name, without prefixes, of the layer that each updates
    copies: dict[str, StoredTensor]  # of the base's embeddings and LM head, which PEFT may save as well
    config: ModelConfig
    vision_tensors: dict[str, StoredTensor]

    @classmethod
    def open(cls, files: ModelFiles) -> "Lora":
        config = ModelConfig(files.name, read_json(files.require(CONFIG)), CONFIG)
        check_config(config)
        path = next(filter(None, map(files.find, WEIGHTS)), None) or files.require(WEIGHTS[0])
        return cls.of(config, open_file(path))

    @classmethod
    def of(cls, config: ModelConfig, tensors: dict[str, StoredTensor]) -> "Lora":
        text, vision, copies = {}, {}, {}
        for name, tensor in tensors.items():
            if _FOR_TRAINING.search(name):
                continue
            if vision_name(name):
                vision[name] = tensor
            elif _NOT_RUN.search(name):
                continue
            elif _is_matrix(tensor) and (_TABLE.search(name) or name.endswith(_HEAD)):
                copies[name] = tensor
            else:
                text[name] = tensor
        if not (pairs := _pairs(text, config)):
            raise ModelError(f"The adapter {config.model} updates no layer of a text model.")
        base, revision = str(config.get("base_model_name_or_path", "")), config.get("revision")
        config.refuse_unread(_HARMLESS)
        return cls(config.model, base, revision, pairs, copies, config, vision)

    def for_vision(self) -> "Lora":
        """Returns the part that updates the vision encoder. It is checked only here, since text doesn't need it."""
        return replace(self, pairs=_pairs(self.vision_tensors, self.config))

    def check_copies(self, base: Mapping[str, StoredTensor], model: str) -> None:
        """Raises unless each copy equals the base's own tensor. There is nothing to check until the base is fetched."""
        for name, copy in self.copies.items() if base else ():
            table = next((tensor for own, tensor in base.items() if _TABLE.search(own)), None)
            head = base.get(_HEAD)
            original = (head or table) if name.endswith(_HEAD) else (table or head)  # tied ones are stored once
            if not (original and _is_copy(copy, original)):
                raise ModelError(
                    f"The adapter {self.name} has its own {name}, which differs from that of {model}. headrace applies "
                    "only LoRA on linear layers. Merge it with PEFT's merge_and_unload."
                )

    def digest(self) -> str:
        digest = hashlib.sha256()
        for bare_name, pair in sorted(self.pairs.items()):
            digest.update(f"{bare_name} {pair.scale!r}".encode())
            for tensor in (pair.down, pair.up):
                digest.update(tensor.read().float().numpy().data)
        return digest.hexdigest()

    def ranks(self, recording: Recording, model: str) -> dict[Matrix, int]:
        """Returns the LoRA rank for each matrix that is updated. This raises if a layer matches no matrix."""
        ranks: dict[Matrix, int] = {}
        matched = set()
        for matrix, most in recording.adaptable().items():
            own = self._pairs_of(matrix)
            for origin in matrix.origins:
                if (pair := own.get(origin.layer)) and (
                    shape := (pair.up.shape[0], pair.down.shape[1])
                ) != origin.shape:
                    raise self.wrong_base(model, f"its {pair.name} is {list(shape)}, not {list(origin.shape)}")
            if (count := sum(pair.rank for pair in own.values())) > most:
                raise ModelError(f"The adapter {self.name} has {count} ranks on {', '.join(own)}; the limit is {most}.")
            matched |= set(map(_bare_name, own))
            ranks |= {matrix: count} if own else {}
        known = {_bare_name(origin.layer) for matrix in recording.parts(Matrix) for origin in matrix.origins}
        for bare_name, pair in self.pairs.items():
            if bare_name not in matched and (bare_name in known or re.search(r"lm_head|\.experts\.", pair.name)):
                raise ModelError(
                    f"The adapter {self.name} updates {pair.name}. headrace applies LoRA to attention and dense "
                    "layers, not to experts or the head. Merge it with PEFT's merge_and_unload."
                )
            if bare_name not in matched and not _HEADS_NOT_RUN.search(pair.name):
                raise self.wrong_base(model, f"that has no layer {pair.name}")
        return ranks

    def wrong_base(self, model: str, sign: str) -> ModelError:
        return ModelError(
            f"The adapter {self.name} is for the base {self.base or 'that it was trained on'}, not {model}: {sign}."
        )

    def _pairs_of(self, matrix: Matrix) -> dict[str, _Pair]:
        bare_names = {origin.layer: _bare_name(origin.layer) for origin in matrix.origins}
        return {layer: self.pairs[bare_name] for layer, bare_name in bare_names.items() if bare_name in self.pairs}

    def updates(self, recording: Recording) -> Iterator[tuple[Matrix, Update]]:
        """Where a matrix fuses several layers, their LoRA ranks are concatenated."""
        for matrix in recording.adaptable():
            parts = [_update(matrix, layer, pair) for layer, pair in self._pairs_of(matrix).items()]
            if parts:
                ups, downs = zip(*parts)
                yield matrix, Update(torch.cat(ups, dim=1), torch.cat(downs))


def _is_matrix(tensor: StoredTensor) -> bool:
    return tensor.dtype in FLOATS and len(tensor.shape) == 2


def _pairs(tensors: dict[str, StoredTensor], config: ModelConfig) -> dict[str, _Pair]:
    halves: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in tensors.items():
        if not (_is_matrix(tensor) and (match := _NAME.fullmatch(name))):
            raise ModelError(f"The adapter {config.model} has {name}, and headrace applies only LoRA on linear layers.")
        halves.setdefault(match[1], {})[match[2]] = tensor
    pairs: dict[str, _Pair] = {}
    for layer, own in halves.items():
        if len(own) != 2 or not 0 < own["A"].shape[0] == own["B"].shape[1]:
            raise ModelError(f"The adapter {config.model} has no matching lora_A and lora_B for {layer}.")
        if other := pairs.get(_bare_name(layer)):
            raise ModelError(f"The adapter {config.model} updates {other.name} and {layer}, of two stacks of layers.")
        pairs[_bare_name(layer)] = _Pair(layer, own["A"], own["B"], _scale(config, layer, own["A"].shape[0]))
    return pairs


def _is_copy(copy: StoredTensor, original: StoredTensor) -> bool:
    """The trainer may have loaded the base at 16 bits, which rounds it."""
    if copy.shape != original.shape or original.dtype not in FLOATS:
        return False
    for start in range(0, copy.shape[0], _COMPARED_ROWS):
        ours, theirs = (each.read(slice(start, start + _COMPARED_ROWS)) for each in (original, copy))
        if not any(theirs.equal(ours.to(dtype).to(theirs.dtype)) for dtype in FLOATS):
            return False
    return True


def _update(matrix: Matrix, layer: str, pair: _Pair) -> Update:
    up, down, first = pair.up.read().float(), pair.down.read().float() * pair.scale, matrix.origins[0]
    if not (up.isfinite().all() and down.isfinite().all()):
        raise ModelError(f"{pair.name} in {pair.up.path} has values that are NaN or infinite.")
    down = down[:, first.columns.start : first.columns.stop]

    def rows(origin: Origin) -> Tensor:
        own = origin.rows
        return up[own.start : own.stop : own.step] if origin.layer == layer else up.new_zeros(len(own), pair.rank)

    up = torch.cat(list(map(rows, matrix.origins)))
    return Update(down.T, up.T) if first.turned else Update(up, down)


def check_config(config: ModelConfig) -> None:
    config.expect("peft_type", "LORA")
    config.expect("bias", "none")
    for name, meaning in _UNIMPLEMENTED.items():
        if config.get(name):
            raise config.error(name, f"headrace does not implement {meaning}. Merge it with PEFT's merge_and_unload")
    if str(config.get("init_lora_weights", True)).lower() not in _KEEPS_BASE:
        raise config.error("init_lora_weights", "that may change the base's weights. Have PEFT save it as plain LoRA")


def _scale(config: ModelConfig, layer: str, rank: int) -> float:
    alphas = config.section("alpha_pattern")
    try:
        pattern = next((each for each in alphas.fields if re.fullmatch(rf"(.*\.)?({each})", layer)), None)
    except re.error as error:
        raise config.error("alpha_pattern", f"one of them is no regular expression ({error})") from None
    usual = config.number("lora_alpha", 8)
    alpha = usual if pattern is None else alphas.number(pattern)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
