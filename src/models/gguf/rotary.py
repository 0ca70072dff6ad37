"""This module turns a GGUF file's RoPE keys and frequency factors into the fields of config.json."""

from typing import Any

from ...errors import ModelError
from .header import Header

FACTORS = "rope_freqs.weight"
_UNROTATED = 1e29  # Gemma 4's converter stops a pair from rotating with a factor above this
_SCALING_FIELDS = {
    "*.rope.scaling.original_context_length": "original_max_position_embeddings",
    "*.rope.scaling.yarn_truncate": "truncate",
    "*.rope.scaling.yarn_beta_fast": "beta_fast",
    "*.rope.scaling.yarn_beta_slow": "beta_slow",
    "*.rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}


def base(header: Header, name: str = "*.rope.freq_base") -> float:
    if (value := header.metadata.number(name, 10_000)) <= 1:
        raise header.metadata.error(name, "it must be more than 1")
    return value


def scaling(header: Header, head_size: int) -> dict[str, Any] | None:
    """Returns `rope_scaling`. A factor with no type is linear, and a type with no factor scales nothing."""
    metadata, architecture = header.metadata, header.architecture
    metadata.expect("*.rope.scaling.type", "none", "linear", "yarn")
    named = metadata.get("*.rope.scaling.type")
    factor = metadata.number("*.rope.scaling.factor", metadata.number("*.rope.scale_linear", 0))
    is_scaled = named != "none" and factor not in ((0,) if named else (0, 1))
    metadata.count("*.rope.scaling.original_context_length", 0)
    metadata.typed("*.rope.scaling.yarn_truncate", bool)
    for name in ("yarn_beta_fast", "yarn_beta_slow", "yarn_log_multiplier"):
        metadata.number(f"*.rope.scaling.{name}", 0)
    # The converter puts both a replacement for YaRN's gain and a multiplier of it here, and llama.cpp ignores the key.
    metadata.get("*.rope.scaling.yarn_attn_factor")
    stated = {ours: value for theirs, ours in _SCALING_FIELDS.items() if (value := metadata.get(theirs)) is not None}
    if architecture == "mistral3" and metadata.peek("*.attention.temperature_scale") is not None:
        stated["llama_4_scaling_beta"] = metadata.number("*.attention.temperature_scale")
    plain = stated if stated.get("llama_4_scaling_beta") else {}

    if is_scaled and (architecture == "gemma4" or (named == "yarn" and FACTORS in header.tensors)):
        name = next(filter(metadata.peek, ("*.rope.scaling.factor", "*.rope.scale_linear")))
        raise metadata.unimplemented(name, f"no such scaling together with {FACTORS}")
    if architecture != "gemma4" and (factors := _factors(header, head_size)):  # Llama 3's scaling
        factors = [each * factor for each in factors] if is_scaled else factors
        gain = {"attention_factor": 1.0} if plain else {}
        return plain | gain | {"rope_type": "longrope", "short_factor": factors, "long_factor": factors}
    if not is_scaled:
        return plain or None
    usual = {"truncate": architecture != "gpt-oss", "mscale": 1.0}
    return usual | stated | {"rope_type": named or "linear", "factor": factor}


def rotated_share(header: Header, head_size: int) -> float:
    """Returns the share of a Gemma 4 head that rotates in the full-attention layers."""
    factors = _factors(header, head_size) or [1.0]
    if not all(each > _UNROTATED for each in factors[factors.count(1) :]):
        raise ModelError(f"{FACTORS} in {header.metadata.file} scales frequencies, which no Gemma 4 model does.")
    return factors.count(1) / len(factors)


def _factors(header: Header, head_size: int) -> list[float]:
    if not (tensor := header.tensors.get(FACTORS)):
        return []
    if header.architecture not in ("llama", "mistral3", "gemma4") or tensor.shape != (head_size // 2,):
        raise ModelError(f"{FACTORS} in {tensor.path} has no place in this {header.architecture} model.")
    factors: list[float] = tensor.read()[0].tolist()
    if not all(each > 0 for each in factors):
        raise ModelError(f"{FACTORS} in {tensor.path} must hold positive numbers. Download the file again.")
    return factors
