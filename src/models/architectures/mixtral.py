"""Mixtral: Mistral with experts."""

from ...kernels.ops import Buffer
from ..builder import Builder
from ..layers.mlp import USUAL_NAMES, expert_weights, mixture
from . import llama
from .family import Family


def record(model: Builder) -> None:
    def mix(x: Buffer, layer: int, at: str) -> None:
        # Transformers has saved these under both sets of names.
        renamed = model.has(f"{at}.mlp.gate.weight")
        at += ".mlp" if renamed else ".block_sparse_moe"
        names = USUAL_NAMES if renamed else ("w1", "w3", "w2")
        experts = expert_weights(model, f"{at}.experts", "intermediate_size", names)
        mixture(model, x, f"{at}.gate", experts, normalize=True)

    llama.record(model, slides=True, mix=mix)


_DEFAULTS = {"rms_norm_eps": 1e-5, "sliding_window": None, "rope_theta": 1e6}
MIXTRAL = Family(record, llama.MISTRAL.defaults | _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2})
