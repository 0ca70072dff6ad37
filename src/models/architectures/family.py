"""What an architecture is, and the config fields that most of them share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..builder import Builder
from ..config import ModelConfig

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class Family:
    """`defaults` are transformers' for fields that config.json omits. `aliases` gives fields their usual name."""

    record: Callable[[Builder], None]
    defaults: dict[str, Any]
    aliases: dict[str, str] = field(default_factory=dict)
    overflows_float16: bool = False
    is_encoder: bool = False
    first_position: Callable[[ModelConfig], int] = lambda config: 0  # the entries before it are not for text

    def complete(self, fields: dict[str, Any]) -> dict[str, Any]:
        completed = self.defaults | {usual: fields[own] for own, usual in self.aliases.items() if own in fields}
        if fields.get("rope_scaling"):  # the older name, which replaces the default as well
            completed.pop("rope_parameters", None)
        return completed | fields


def defaults(*sizes: int, context: int, **others: Any) -> dict[str, Any]:
    return {**dict(zip(_SIZES, sizes)), "max_position_embeddings": context, "rms_norm_eps": 1e-6, **others}


def layer_types(model: Builder, usual: str, other: str, is_other: Callable[[int], bool]) -> list[str]:
    """Each layer's kind, from `layer_types` if the config has them."""
    return model.config.by_layer("layer_types", model.layers, lambda n: other if is_other(n) else usual, usual, other)


def windows(model: Builder, slides: Callable[[int], bool]) -> list[int]:
    """Each layer's window, or 0."""
    types = layer_types(model, "full_attention", "sliding_attention", slides)
    return [model.config.count("sliding_window", 0) if kind == "sliding_attention" else 0 for kind in types]
