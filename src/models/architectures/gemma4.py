"""Gemma 4 has larger heads in its full-attention layers, and its last layers may share earlier layers' KV cache.

The small models add per-layer embeddings. In the MoE models, the experts run in parallel with the dense MLP.
"""

from dataclasses import replace
from functools import cache, partial

from ...kernels import ops
from ...kernels.ops import Buffer
from ...kernels.recording import DraftHead
from ...kernels.storage import Pages
from ...kernels.weights import Vector
from ..builder import Builder
from ..checkpoints.matrices import whole
from ..checkpoints.stored import Projection
from ..config import ModelConfig
from ..layers.attention import AttentionWeights, ScoreOptions, attention
from ..layers.experts import expert_weights, experts, route
from ..layers.mlp import feed_forward, mlp_weights
from ..layers.positions import rope_for_layer_type
from .family import Family, defaults, layer_types

_FULL, _SLIDING = "full_attention", "sliding_attention"
ASSISTANT = "mtp"  # the prefix of an assistant's tensors, once they are among the model's


def _layer_config(config: ModelConfig, layer: int, kind: str) -> ModelConfig:
    """Returns one layer's config.

    transformers saves overrides in `per_layer_config`. Published configs have `global_*` fields for full attention.
    """
    own = {}
    if config.get("per_layer_config") is not None:
        listed = config.section("per_layer_config")
        own = next((listed.section(key).fields for key in listed.fields if key.isdigit() and int(key) == layer), {})
        if own.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unimplemented("per_layer_config", "only head_dim and num_key_value_heads in it")
    elif kind == _FULL:
        own["head_dim"] = config.count("global_head_dim", 512)
        if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return ModelConfig(config.model, config.fields | own)


def _attention_weights(model: Builder, prefix: str, own: ModelConfig, kind: str, shares_kv: bool) -> AttentionWeights:
    size, kv_heads, bias = own.count("head_dim"), own.count("num_key_value_heads"), bool(own.get("attention_bias"))
    if model.heads % kv_heads:
        raise own.error("num_key_value_heads", f"it must divide the {model.heads} attention heads")
    value_name = "k" if kind == _FULL and own.get("attention_k_eq_v") else "v"
    queries, keys, values = (
        whole(Projection(f"{prefix}.{name}_proj", heads * size, model.width, bias)).runs(size)
        for name, heads in (("q", model.heads), ("k", kv_heads), (value_name, kv_heads))
    )
    if shares_kv:
        model.ignore(f"{prefix}.k_", f"{prefix}.v_")
    return AttentionWeights(
        queries,
        keys,
        values,
        Projection(f"{prefix}.o_proj", model.width, model.heads * size, bias),
        query_norm=model.norm_weight(f"{prefix}.q_norm", size),
        key_norm=None if shares_kv else model.norm_weight(f"{prefix}.k_norm", size),
        normalizes_values=True,
    )


def _add_experts(model: Builder, prefix: str, dense: Buffer) -> Buffer:
    config, vector = model.config, model.matrices.vector
    x = model.residual(vector(f"{prefix}.router.scale", model.width, scale=model.width**-0.5))
    scales = vector(f"{prefix}.router.per_expert_scale", config.count("num_local_experts"))
    choice = route(model, x, f"{prefix}.router.proj", normalize=True, scales=scales)
    weights = expert_weights(model, f"{prefix}.experts", config.count("moe_intermediate_size"))
    x = model.norm(f"{prefix}.pre_feedforward_layernorm_2")
    sparse = model.summed(experts(model, x, choice, weights, model.activation("hidden_activation")))
    out = model.normalized("both", dense, f"{prefix}.post_feedforward_layernorm_1", fp32=True)
    norm = model.norm_weight(f"{prefix}.post_feedforward_layernorm_2")
    model.record(ops.Gate(out, sparse, None, norm=norm, group=model.width, eps=model.eps, add=True))
    return out


def _layer_inputs(model: Builder, size: int) -> Buffer:
    """Records all layers' extra inputs: (per-layer embedding + a projection of the token embedding) / sqrt(2)."""
    model.config.expect("vocab_size_per_layer_input", model.vocabulary)
    inputs = Buffer(model.layers * size)
    model.record(ops.Embed(inputs, model.table("model.embed_tokens_per_layer", inputs.width), (size / 2) ** 0.5))
    weight = model.matrices.join([whole(Projection("model.per_layer_model_projection", inputs.width, model.width))])
    projected = model.linear("projected inputs", model.residual(), weight)
    norm = model.norm_weight("model.per_layer_projection_norm", size, scale=0.5**0.5)
    # Gemma divides the projection by sqrt(width) before its norm, which is the same as multiplying eps by width.
    model.record(ops.Gate(inputs, projected, None, norm=norm, group=size, eps=model.eps * model.width, add=True))
    return inputs


def _add_layer_input(model: Builder, prefix: str, inputs: Buffer, layer: int) -> None:
    join, size = model.matrices.join, inputs.width // model.layers
    own, gated = model.buffer("layer input", size), model.buffer("gated", size)
    model.record(ops.Copy(own, inputs, size, source=layer * size))
    gate_weight = join([whole(Projection(f"{prefix}.per_layer_input_gate", size, model.width))])
    gate_logits = model.linear("gate", model.residual(), gate_weight)
    model.record(ops.Gate(gated, own, gate_logits, model.activation("hidden_activation")))
    output = join([whole(Projection(f"{prefix}.per_layer_projection", model.width, size))])
    model.end_whole_block(model.linear("delta", gated, output, fp32=True))
    model.norm_output(f"{prefix}.post_per_layer_input_norm")


def _decoder(model: Builder, root: str, first_shared: int, pages: dict[str, Pages]) -> None:
    """`pages` has the latest KV cache of each kind of layer, which the layers from `first_shared` on read."""
    config = model.config
    config.expect("use_bidirectional_attention", False, "vision")
    kinds = [*layer_types(model, _FULL, _SLIDING, lambda layer: (layer + 1) % 6 != 0)[:-1], _FULL]
    if first_shared < 0 or not {*kinds[:first_shared], *pages} >= set(kinds):
        raise config.error("num_kv_shared_layers", "it must leave a layer of each kind to share with")
    rope = cache(lambda kind, size: rope_for_layer_type(model, kind, size))
    input_size = config.count("hidden_size_per_layer_input", 0)
    inputs = _layer_inputs(model, input_size) if input_size else None
    for layer, kind in enumerate(kinds):
        prefix, own, shares_kv = f"{root}.layers.{layer}", _layer_config(config, layer, kind), layer >= first_shared
        window = config.count("sliding_window") if kind == _SLIDING else 0
        whole_images = bool(model.images and model.images.both_ways) and kind == _SLIDING
        scores = ScoreOptions(rope(kind, own.count("head_dim")), window, scale=1.0, whole_images=whole_images)
        x = model.norm(f"{prefix}.input_layernorm")
        weights = _attention_weights(model, f"{prefix}.self_attn", own, kind, shares_kv)
        if shares_kv and (pages[kind].key_size != own.count("head_dim") or model.heads % pages[kind].kv_heads):
            raise own.error("head_dim", "its heads must match those of the KV cache that it shares")
        pages[kind] = attention(model, x, weights, scores, pages[kind] if shares_kv else None)
        model.norm_output(f"{prefix}.post_attention_layernorm")

        size = 2 * model.mlp_size if shares_kv and config.get("use_double_wide_mlp") else model.mlp_size
        x, mlp = model.norm(f"{prefix}.pre_feedforward_layernorm"), mlp_weights(model, f"{prefix}.mlp", size)
        out = model.summed(feed_forward(model, x, mlp, model.activation("hidden_activation")))
        model.end_whole_block(_add_experts(model, prefix, out) if config.get("enable_moe_block") else out)
        model.norm_output(f"{prefix}.post_feedforward_layernorm")
        if inputs:
            _add_layer_input(model, prefix, inputs, layer)
        model.rescale(f"{prefix}.layer_scalar")


def record(model: Builder) -> None:
    pages: dict[str, Pages] = {}
    model.embed("model.embed_tokens", model.width**0.5)
    _decoder(model, "model", model.layers - model.config.count("num_kv_shared_layers", 0), pages)
    model.head("model.norm", model.config.number("final_logit_softcapping", 0))
    model.record_assistant = partial(_record_assistant, model, pages)


def _record_assistant(model: Builder, pages: dict[str, Pages], assistant: Builder) -> None:
    """An assistant is a small Gemma 4 that attends to the model's KV cache, and has none of its own.

    It reads a token's embedding and the hidden state before it. Every draft is rotated as the first would be.
    """
    config, latest, width = assistant.config, model.lm_head.x, model.width
    for field, size in (("backbone_hidden_size", width), ("vocab_size", model.vocabulary)):
        if config.count(field) != size:
            raise config.error(field, f"{model.config.model} has {size}. Use that model's own assistant")
    hidden, joined = Buffer(width), Buffer(2 * width)
    assistant.record(model.embedding)
    assistant.record(ops.ReadRows(hidden, latest, width))
    for start, part in ((0, model.embedding.out), (width, hidden)):
        assistant.record(ops.Copy(joined, part, width, start=start))
    projection = assistant.matrix(f"{ASSISTANT}.pre_projection", assistant.width, 2 * width)
    assistant.restart(assistant.linear("stream", joined, projection, fp32=True))
    _decoder(assistant, f"{ASSISTANT}.model", 0, dict(pages))
    last = assistant.norm_into(Buffer(assistant.width, per_logit_row=True), f"{ASSISTANT}.model.norm")
    assistant.record(ops.Linear(latest, last, assistant.matrix(f"{ASSISTANT}.post_projection", width, assistant.width)))
    head = "lm_head" if assistant.has(f"{ASSISTANT}.lm_head.weight") else "model.embed_tokens"
    assistant.record(ops.Linear(model.lm_head.out, last, assistant.table(f"{ASSISTANT}.{head}", assistant.width)))
    ((draft, _),) = assistant.recording.segments()
    for op in draft:
        if isinstance(op, ops.RopeTable):
            op.axes = Vector.full(op.frequencies.size, 0)
    model.recording.head = DraftHead([], draft)


GEMMA4 = Family(
    record,
    defaults(262144, 2304, 9216, 30, 8, context=131072, num_key_value_heads=4, head_dim=256, sliding_window=512)
    | {
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "use_bidirectional_attention": None,
        "per_layer_config": None,
        "rope_parameters": {
            _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    aliases={"num_experts": "num_local_experts", "top_k_experts": "num_experts_per_tok"},
    overflows_float16=True,
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    defaults={name: value for name, value in GEMMA4.defaults.items() if not name.endswith("per_layer_input")}
    | {"max_position_embeddings": 262144, "sliding_window": 1024, "use_bidirectional_attention": "vision"},
)
