"""Mixtral is Mistral with a mixture of experts in place of each MLP."""

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.experts import expert_weights, experts, route
from ..layers.mlp import NUMBERED_NAMES, USUAL_NAMES
from . import llama
from .family import Family


def record(model: Builder) -> None:
    def mlp_block(x: Buffer, layer: int, prefix: str) -> None:
        # Transformers has saved these under both sets of names.
        renamed = model.has(f"{prefix}.mlp.gate.weight")
        prefix += ".mlp" if renamed else ".block_sparse_moe"
        weights = expert_weights(model, f"{prefix}.experts", model.mlp_size, USUAL_NAMES if renamed else NUMBERED_NAMES)
        choice = route(model, x, f"{prefix}.gate", normalize=True)
        model.end_block(experts(model, x, choice, weights, model.activation("hidden_act")))

    llama.record(model, slides=True, mlp_block=mlp_block)


_DEFAULTS = {"rms_norm_eps": 1e-5, "sliding_window": None, "rope_theta": 1e6}
MIXTRAL = Family(record, llama.MISTRAL.defaults | _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2})
