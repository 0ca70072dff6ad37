"""A `Family` describes an architecture. The helpers here read config fields that most families share."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..builder import Builder
from ..config import ModelConfig

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# In a family whose attention is sparse, configs name such a layer in all these ways.
SPARSE_ATTENTION = ("full_attention", "indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention")


@dataclass(frozen=True)
class Family:
    """A family has a function that records its forward pass, and the rules for reading its config.

    `defaults` are transformers' values for fields that config.json omits. `aliases` maps the family's own field names
    to the usual ones. `renames` are regex substitutions, which turn the published names of tensors into those that
    transformers holds them under, since adapters and trainers use those.
    """

    record: Callable[[Builder], None]
    defaults: dict[str, Any]
    aliases: dict[str, str] = field(default_factory=dict)
    renames: dict[str, str] = field(default_factory=dict)
    overflows_float16: bool = False
    is_encoder: bool = False
    first_position: Callable[[ModelConfig], int] = lambda config: 0  # earlier position embeddings are reserved

    def complete(self, fields: dict[str, Any]) -> dict[str, Any]:
        completed = self.defaults | {usual: fields[own] for own, usual in self.aliases.items() if own in fields}
        if fields.get("rope_scaling"):  # this older field also overrides the default rope_parameters
            completed.pop("rope_parameters", None)
        return completed | fields

    def held_name(self, name: str) -> str:
        for published, held in self.renames.items():
            name = re.sub(published, held, name)
        return name


def defaults(*sizes: int, context: int, **others: Any) -> dict[str, Any]:
    return {**dict(zip(_SIZES, sizes)), "max_position_embeddings": context, "rms_norm_eps": 1e-6, **others}


def layer_types(model: Builder, usual: str, other: str, is_other: Callable[[int], bool]) -> list[str]:
    """Returns each layer's type, from the config's `layer_types` if present, and otherwise from `is_other`."""
    return model.config.by_layer("layer_types", model.layers, lambda n: other if is_other(n) else usual, usual, other)


def windows(model: Builder, slides: Callable[[int], bool]) -> list[int]:
    """Returns each layer's sliding window, or 0 for full attention."""
    types = layer_types(model, "full_attention", "sliding_attention", slides)
    return [model.config.count("sliding_window", 0) if kind == "sliding_attention" else 0 for kind in types]
