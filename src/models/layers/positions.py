"""This module computes RoPE frequencies and ALiBi slopes. They are fixed per engine: cached keys depend on them."""

import math

import torch
from torch import Tensor

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.weights import Vector
from ...portable_math import log, power
from ..builder import Builder
from ..config import ModelConfig
from ..portable_tensors import powers


def rope_table(model: Builder, settings: ModelConfig, head_size: int = 0) -> Buffer:
    frequencies, scale = rope_frequencies(settings, head_size or model.head_size, model.context)
    rope = Buffer(2 * len(frequencies), fp32=True)
    sections = model.images.rope_sections if model.images else ()
    axes = _interleaved_axes(len(frequencies), sections) if sections else None
    model.record(ops.RopeTable(rope, Vector(len(frequencies), lambda: frequencies), scale, axes))
    return rope


def _interleaved_axes(pairs: int, sections: tuple[int, ...]) -> Vector:
    """Time, rows and columns take frequencies in turn. Once an axis has its share, time takes its turns."""
    axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]
    return Vector(pairs, lambda: torch.tensor(axes, dtype=torch.float32))


def full_rope(model: Builder) -> Buffer:
    settings = rope_settings(model.config)
    settings.expect("partial_rotary_factor", 1)
    return rope_table(model, settings)


def rope_for_layer_type(model: Builder, kind: str, head_size: int = 0, **fields: object) -> Buffer:
    """Records the RoPE table for one layer type, in a model whose types have different settings.

    `fields` override the config's. The config's `rope_scaling` applies only to full attention.
    """
    config = model.config
    fields["rope_parameters"] = config.section("rope_parameters").get(kind)
    if kind != "full_attention":
        fields["rope_scaling"] = None
    return rope_table(model, rope_settings(ModelConfig(config.model, config.fields | fields)), head_size)


def rope_settings(config: ModelConfig) -> ModelConfig:
    """Gathers the RoPE settings from `rope_parameters` and from the older `rope_scaling` and top-level fields."""
    names = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
    settings = {name: config.get(name) for name in names}
    settings |= config.section("rope_parameters").fields | config.section("rope_scaling").fields
    scaling = config.section("rope_scaling")
    kind = scaling.get("rope_type", scaling.get("type")) or settings.get("rope_type") or settings.get("type")
    # For text, the three axes of multimodal RoPE have the same position, so it is plain RoPE.
    settings["rope_type"] = "default" if kind in (None, "mrope") else kind
    original = "original_max_position_embeddings"
    settings[original] = config.get(original, settings.get(original, settings["max_position_embeddings"]))
    return ModelConfig(config.model, settings)


def stretched_context(config: ModelConfig) -> int:
    """Returns the context length that YaRN allows, or 0 without YaRN.

    Qwen2.5's instructions are to add YaRN while leaving max_position_embeddings at the trained length.
    """
    settings = rope_settings(config)
    if settings.get("rope_type") != "yarn" or "factor" not in settings.fields or "long_factor" in settings.fields:
        return 0
    return int(settings.count("original_max_position_embeddings") * settings.number("factor"))


def long_factors_warning(config: ModelConfig, context: int) -> str | None:
    settings = rope_settings(config)
    if not settings.get("long_factor") or context <= (trained := settings.count("original_max_position_embeddings")):
        return None
    return (
        f"The rotary factors for long contexts apply to every request, where transformers uses them only past "
        f"{trained:,} tokens. For short prompts, set max_context={trained}."
    )


def rope_frequencies(settings: ModelConfig, head_size: int, context: int) -> tuple[Tensor, float]:
    """Returns RoPE's inverse frequencies, and the factor that multiplies the cosines and sines."""
    # Dynamic scaling begins only past max_position_embeddings, which no request can exceed.
    settings.expect("rope_type", "default", "dynamic", "linear", "llama3", "yarn", "longrope", "proportional")
    size = int(head_size * settings.number("partial_rotary_factor", 1))
    if settings.get("rope_type") == "proportional":
        return _proportional(settings, head_size, size // 2), 1.0
    if size % 2 or not 0 < size <= head_size:
        raise settings.error("partial_rotary_factor", f"{size} of a head's {head_size} elements can't be paired")
    periods = powers(settings.number("rope_theta", 10_000), torch.arange(0, size, 2, dtype=torch.float32) / size)
    match settings.get("rope_type"):
        case "linear":
            return 1 / periods / settings.number("factor"), 1.0
        case "llama3":
            low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            turns = settings.count("original_max_position_embeddings") / (2 * math.pi * periods)
            return _blend(periods, settings.number("factor"), (turns - low) / max(high - low, 1e-9)), 1.0
        case "yarn":
            return _yarn(settings, periods)
        case "longrope":
            return _longrope(settings, periods, context)
    return 1 / periods, 1.0


def _proportional(settings: ModelConfig, head_size: int, rotated_pairs: int) -> Tensor:
    """Returns frequencies spaced over the whole head, of which only the highest `rotated_pairs` are not zero."""
    exponents = torch.arange(0, head_size, 2, dtype=torch.float32) / head_size
    frequencies: Tensor = 1 / powers(settings.number("rope_theta", 10_000), exponents) / settings.number("factor", 1)
    frequencies[rotated_pairs:] = 0
    return frequencies


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * log(max(factor, 1))


def _blend(periods: Tensor, factor: float, unscaled_share: Tensor) -> Tensor:
    share = unscaled_share.clamp(0, 1)
    return (1 - share) / (factor * periods) + share / periods


def _scaling(settings: ModelConfig) -> tuple[int, float]:
    trained = settings.count("original_max_position_embeddings")
    return trained, settings.number("factor", settings.count("max_position_embeddings") / trained)


def _yarn(settings: ModelConfig, periods: Tensor) -> tuple[Tensor, float]:
    trained, factor = _scaling(settings)

    def pair_making(turns: float) -> float:
        return len(periods) * log(trained / (2 * math.pi * turns)) / log(settings.number("rope_theta", 10_000))

    first, last = pair_making(settings.number("beta_fast", 0) or 32), pair_making(settings.number("beta_slow", 0) or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(periods) - 1)
    ramp = (torch.arange(len(periods), dtype=torch.float32) - first) / (last - first or 0.001)
    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    scale = yarn_gain(factor, above) / yarn_gain(factor, below) if above and below else yarn_gain(factor, 1)
    return _blend(periods, factor, 1 - ramp), settings.number("attention_factor", scale)


def _longrope(settings: ModelConfig, periods: Tensor, context: int) -> tuple[Tensor, float]:
    trained, factor = _scaling(settings)
    name = "long_factor" if context > trained else "short_factor"
    factors = settings.get(name)
    if not isinstance(factors, list) or len(factors) != len(periods):
        raise settings.error(name, f"it must list {len(periods)} numbers")
    scale = math.sqrt(1 + log(max(factor, 1)) / log(trained))
    return 1 / (torch.tensor(factors, dtype=torch.float32) * periods), settings.number("attention_factor", scale)


def alibi_slopes(heads: int) -> Tensor:
    """Returns a geometric series for the largest power of two of the heads, and in-between slopes for the others."""
    whole = 2 ** int(math.log2(heads))
    exponents = [i + 1.0 for i in range(whole)] + [i + 0.5 for i in range(heads - whole)]
    return torch.tensor([power(2, -8 * exponent / whole) for exponent in exponents], dtype=torch.float32)
