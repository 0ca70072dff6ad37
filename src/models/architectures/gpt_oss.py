"""gpt-oss has attention sinks, and experts with biases and a clamped SwiGLU."""

from ...kernels import ops
from ...kernels.ops import Buffer
from ..builder import Builder
from ..checkpoints.stored import Projection
from ..layers.attention import ScoreOptions
from ..layers.experts import ExpertWeights, experts, route, stacked_experts
from ..layers.mlp import mlp_weights
from ..layers.positions import full_rope
from . import llama
from .family import Family, defaults, windows


def _expert_weights(model: Builder, prefix: str) -> ExpertWeights:
    if model.has(f"{prefix}.0.gate_proj.weight"):  # GGUF files give each expert its own layers
        return lambda expert: mlp_weights(model, f"{prefix}.{expert}", model.mlp_size, bias=True)
    up = Projection(f"{prefix}.gate_up_proj", 2 * model.mlp_size, model.width, bias=True, transposed=True)
    down = Projection(f"{prefix}.down_proj", model.width, model.mlp_size, bias=True, transposed=True)
    return stacked_experts(model, up, down, interleaved=True)


def record(model: Builder) -> None:
    model.config.expect("swiglu_alpha", ops.SWIGLU_SLOPE)
    window, rope = windows(model, lambda layer: layer % 2 == 0), full_rope(model)

    def scores(layer: int) -> ScoreOptions:
        sinks = model.matrices.vector(f"model.layers.{layer}.self_attn.sinks", model.heads)
        return ScoreOptions(rope, window[layer], sinks=sinks)

    def mlp_block(x: Buffer, layer: int, prefix: str) -> None:
        choice = route(model, x, f"{prefix}.mlp.router", router_bias=True, normalize=True)
        weights = _expert_weights(model, f"{prefix}.mlp.experts")
        model.end_block(experts(model, x, choice, weights, "clamped_swiglu", model.config.number("swiglu_limit")))

    model.embed("model.embed_tokens")
    llama.decoder(model, llama.plain_attention(model, scores), mlp_block)
    model.head("model.norm")


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
GPT_OSS = Family(
    record,
    defaults(201088, 2880, 2880, 36, 64, context=131072, num_key_value_heads=8, head_dim=64, rms_norm_eps=1e-5)
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0, "sliding_window": 128}
    | {"attention_bias": True, "rope_theta": 150000.0, "rope_parameters": _YARN},
    aliases={"num_experts": "num_local_experts"},
    overflows_float16=True,
)
