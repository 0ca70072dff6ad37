"""What an architecture is, and the tensor names and config fields that most of them share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...kernels.ops import Buffer
from ..builder import Builder
from ..checkpoints.formats import Projection
from ..checkpoints.matrices import Piece, split, whole
from ..layers.positions import rotary_settings

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@dataclass(frozen=True)
class Family:
    """`defaults` are transformers' for fields that config.json omits. `aliases` gives fields their usual name."""

    record: Callable[[Builder], None]
    defaults: dict[str, Any]
    aliases: dict[str, str] = field(default_factory=dict)
    overflows_float16: bool = False


def defaults(*sizes: int, context: int, **others: Any) -> dict[str, Any]:
    return {**dict(zip(_SIZES, sizes)), "max_position_embeddings": context, "rms_norm_eps": 1e-6, **others}


def full_rotary(model: Builder) -> Buffer:
    settings = rotary_settings(model.config)
    settings.expect("partial_rotary_factor", 1)
    return model.rotary(settings)


def windows(model: Builder, slides: Callable[[int], bool]) -> list[int]:
    """Each layer's window or 0, from `layer_types` if the config has them."""
    config, kinds = model.config, ("full_attention", "sliding_attention")
    types = config.get("layer_types", [kinds[slides(layer)] for layer in range(model.layers)])
    if not isinstance(types, list) or len(types) < model.layers or any(kind not in kinds for kind in types):
        raise config.error("layer_types", f"it must name {' or '.join(kinds)} for each layer")
    return [config.count("sliding_window", 0) if kind == kinds[1] else 0 for kind in types]


def attention_layers(
    model: Builder, at: str, bias: bool = False, output_bias: bool = False, fused: str = ""
) -> tuple[list[Piece], Projection]:
    """Queries, keys and values, stored apart or as the one layer `fused`, and the output projection."""
    sizes = [heads * model.head_size for heads in (model.heads, model.kv_heads, model.kv_heads)]
    output = Projection(f"{at}.o_proj", model.width, sizes[0], output_bias)
    if fused:
        return split(Projection(f"{at}.{fused}", sum(sizes), model.width, bias), *sizes), output
    return [whole(Projection(f"{at}.{n}_proj", size, model.width, bias)) for n, size in zip("qkv", sizes)], output


def mlp_layers(
    model: Builder,
    at: str,
    size_field: str = "intermediate_size",
    bias: bool = False,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> tuple[list[Piece], Piece]:
    size = model.config.count(size_field)
    up = [whole(Projection(f"{at}.{name}", size, model.width, bias)) for name in names[:2]]
    return up, whole(Projection(f"{at}.{names[2]}", model.width, size, bias))
