"""Mixtral: Mistral with experts."""

from ...kernels.ops import Buffer
from ..builder import Builder
from . import llama
from .family import Family, mlp_layers


def record(model: Builder) -> None:
    def mix(x: Buffer, layer: int, at: str) -> None:
        # Transformers has saved these under both sets of names.
        renamed = model.has(f"{at}.mlp.gate.weight")
        at += ".mlp" if renamed else ".block_sparse_moe"
        names = ("gate_proj", "up_proj", "down_proj") if renamed else ("w1", "w3", "w2")
        count = model.config.count("num_local_experts")
        experts = [mlp_layers(model, f"{at}.experts.{expert}", names=names) for expert in range(count)]
        model.experts(x, f"{at}.gate", experts, normalize=True)

    llama.record(model, slides=True, mix=mix)


_DEFAULTS = {"rms_norm_eps": 1e-5, "sliding_window": None, "rope_theta": 1e6}
MIXTRAL = Family(record, llama.MISTRAL.defaults | _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2})
