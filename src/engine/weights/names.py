"""Finds which of the checkpoint's tensors a trainer means by a name.

A trainer's names differ from the checkpoint's in three ways. Wrappers such as DDP and PEFT add parts to them, each
model class has its own prefix, and transformers renames and stacks the experts of an MoE as it loads them.
"""

import itertools
import re
from collections.abc import Iterator, Mapping

from ...errors import ModelError
from ...models.checkpoints.tensors import StoredTensor

# The attributes under which DistributedDataParallel, torch.compile, FSDP, activation checkpointing, PEFT, Lightning
# and TRL's value head keep the module that they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_model\.model|base_layer"
    r"|token_adapter|_forward_module|pretrained_model|modules_to_save\.[^.]+)\."
)
_SENTENCE_TRANSFORMER = re.compile(r"^0\.(?:auto_)?model\.")
_PREFIXES = re.compile(r"^(?:(?:model|language_model|text_model|llm|transformer|backbone|bert|roberta|mpnet)\.)+")
_RENAMED = {
    "block_sparse_moe.input_linear.weight": "mlp.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "mlp.experts.down_proj",
    "block_sparse_moe.": "mlp.",
    ".router.layer.": ".router.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj")
_OTHER_MODULES = re.compile(
    r".*(vis(ion|ual)|image|video|audio|projector|connector).*|mtp|pooler|cls|score|lm_head|v_head"
)
_BUFFERS = ("inv_freq", "position_ids", "token_type_ids")
_FIXED_TABLES = ("tid2eid", "layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")  # never trained
_CURES = {
    r"\.lora_": "Call PEFT's merge_adapter(), and leave out the tensors with lora_ in their names.",
    r"\.trainable_tokens_": "After PEFT's merge_adapter(), leave out those with trainable_tokens_ in their names too.",
    r"_flat_param": "Gather FSDP's parameters first, with summon_full_params() or a full state dict.",
}


def unwrapped(name: str) -> str:
    return _SENTENCE_TRANSFORMER.sub("", _WRAPPERS.sub("", name))


def _key(name: str) -> str:
    """All the names of one tensor have the same key."""
    name = _PREFIXES.sub("", name)
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


def _parts_of(key: str) -> Iterator[str]:
    """Yields the keys that the parts of a tensor would have, if it is one that transformers joins as it loads."""
    if stacked := _STACKED.fullmatch(key):
        layers = [f"{layer}_proj.weight" for layer in stacked[2].split("_")]
        yield from (f"{stacked[1]}.{expert}.{layer}" for expert in itertools.count() for layer in layers)
    elif key.endswith(".conv1d.weight"):
        yield from (key.replace(".conv1d.", f".{name}_conv1d.") for name in "qkv")
    elif key.endswith(".ngram_embedding.weight"):
        yield from (key.replace(".weight", f".shard_{shard}.weight") for shard in itertools.count())


def _top_module(name: str) -> str:
    return _key(name).partition(".")[0]


class TensorNames:
    def __init__(
        self, used: Mapping[str, StoredTensor], stored: Mapping[str, StoredTensor], aliases: Mapping[str, str]
    ) -> None:
        """`used` has the tensors that the model reads, and `stored` has all that the files do, by their names there."""
        names = {id(tensor): name for name, tensor in used.items()}
        aliases = {alias: names[id(tensor)] for alias, tensor in stored.items() if id(tensor) in names} | {**aliases}
        self._by_key = {_key(alias): name for alias, name in (aliases | {name: name for name in used}).items()}
        self._unread = set(map(_key, stored)) - self._by_key.keys()
        self._running_modules = set(map(_top_module, self._by_key))
        self._other_modules = set(map(_top_module, self._unread))

    def find(self, name: str) -> list[str]:
        """Returns the model's names for a tensor's consecutive parts. A tensor that the model never reads has none."""
        key = _key(name)
        if key.endswith(_FIXED_TABLES):
            return []
        if key in self._by_key:
            return [self._by_key[key]]
        if parts := [self._by_key[each] for each in itertools.takewhile(self._by_key.__contains__, _parts_of(key))]:
            return parts
        if self._is_unread(key):
            return []
        cure = next((cure for sign, cure in _CURES.items() if re.search(sign, name)), "")
        raise ModelError(f"Nothing was updated, since the model has no {name}. {cure}".strip())

    def _is_unread(self, key: str) -> bool:
        # PEFT keeps the original of a module beside the copy that it trains.
        if key in self._unread or key.endswith(_BUFFERS) or "original_module" in key.split("."):
            return True
        module = _top_module(key)
        is_other = module in self._other_modules or bool(_OTHER_MODULES.fullmatch(module))
        return is_other and module not in self._running_modules
