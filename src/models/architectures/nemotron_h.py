"""In Nemotron-H and Nemotron 3, each layer is a single block: Mamba-2, attention without RoPE, an MLP, or experts."""

from ...kernels import ops
from ...kernels.ops import Buffer
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..config import ModelConfig
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.convolution import count_taps
from ..layers.experts import add_shared_expert, expert_weights, experts, sigmoid_route
from ..layers.mamba2 import Mamba2, mamba2
from ..layers.mlp import UNGATED_NAMES, MlpWeights, mlp, mlp_weights
from .family import Family, defaults


def _mamba(model: Builder, x: Buffer, prefix: str) -> None:
    config = model.config
    heads, head_size = config.count("mamba_num_heads"), config.count("mamba_head_dim")
    groups, key_size = config.count("n_groups"), config.count("ssm_state_size")
    taps, activation = count_taps(config, "conv_kernel"), model.activation("mamba_hidden_act")
    biases = bool(config.get("use_conv_bias")), bool(config.get("use_bias"))
    mamba2(model, x, prefix, Mamba2(heads, head_size, groups, key_size, taps, activation, *biases))


def _attention(model: Builder, x: Buffer, prefix: str) -> None:
    attention(model, x, attention_weights(model, prefix), ScoreOptions())


def _mlp_weights(model: Builder, prefix: str, size: int) -> MlpWeights:
    return mlp_weights(model, prefix, size, bool(model.config.get("mlp_bias")), UNGATED_NAMES)


def _mlp(model: Builder, x: Buffer, prefix: str) -> None:
    mlp(model, x, _mlp_weights(model, prefix, model.mlp_size), model.activation("mlp_hidden_act"))


def _experts(model: Builder, x: Buffer, prefix: str) -> None:
    """Records an MoE block. With `moe_latent_size`, the routed experts work on a narrower projection of the input."""
    config, activation, join = model.config, model.activation("mlp_hidden_act"), model.matrices.join
    choice, latent = sigmoid_route(model, x, f"{prefix}.gate"), config.count("moe_latent_size", 0)
    weights = expert_weights(model, f"{prefix}.experts", config.count("moe_intermediate_size"), UNGATED_NAMES, latent)
    if latent:
        config.expect("mlp_bias", False)
        narrow = model.linear("latent", x, join([whole(Projection(f"{prefix}.fc1_latent_proj", latent, model.width))]))
        model.record(ops.Copy(narrow, experts(model, narrow, choice, weights, activation), latent))
        widen = join([whole(Projection(f"{prefix}.fc2_latent_proj", model.width, latent))])
        out = model.linear("widened", narrow, widen, fp32=True)
    else:
        out = experts(model, x, choice, weights, activation)
    shared = _mlp_weights(model, f"{prefix}.shared_experts", config.count("moe_shared_expert_intermediate_size"))
    add_shared_expert(model, out, x, shared, activation)
    model.end_block(out)


_BLOCKS = (
    dict.fromkeys(["M", "mamba", "linear_attention"], _mamba)
    | dict.fromkeys(["*", "attention", "full_attention"], _attention)
    | dict.fromkeys(["-", "mlp"], _mlp)
    | dict.fromkeys(["E", "moe"], _experts)
)


def _kinds(config: ModelConfig) -> list[str]:
    field = next((name for name in ("layers_block_type", "layer_types") if config.get(name)), "hybrid_override_pattern")
    kinds = config.get(field, "ME*-")
    if not isinstance(kinds, str | list) or not kinds or any(str(kind) not in _BLOCKS for kind in kinds):
        raise config.error(field, f"each layer must be one of {', '.join(_BLOCKS)}")
    config.at_most(field, len(kinds), 4096)
    return list(kinds)


def record(model: Builder) -> None:
    kinds = _kinds(model.config)
    model.layers = len(kinds)
    root = "backbone" if model.has("backbone.norm_f.weight") else "model"
    model.embed(f"{root}.embeddings")
    for layer, kind in enumerate(kinds):
        _BLOCKS[kind](model, model.norm(f"{root}.layers.{layer}.norm"), f"{root}.layers.{layer}.mixer")
    model.head(f"{root}.norm_f")


NEMOTRON_H = Family(
    record,
    defaults(131072, 4096, 21504, 4, 32, context=4096, num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5)
    | {"mlp_hidden_act": "relu2", "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8}
    | {"conv_kernel": 4, "use_conv_bias": True, "num_local_experts": 8, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688}
    | {"routed_scaling_factor": 1.0, "norm_topk_prob": True},
    aliases={
        "layer_norm_epsilon": "rms_norm_eps",
        "n_routed_experts": "num_local_experts",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_dt_limit": "time_step_limit",
    },
)
