"""Decides whether a tensor that a model never reads is harmless, or shows that the checkpoint is another model's."""

import re
from collections.abc import Mapping, Set

from .tensors import StoredTensor

_SPARE = re.compile(
    # Older libraries saved these buffers, which follow from the config.
    r"(inv_freq|position_ids|token_type_ids|causal_mask|\.(attn|attention)\.(masked_)?bias|weight_shape"
    # These only quantize activations or the KV cache.
    r"|(\.|_proj_)(input|output|activation|prob|k|v|q|kv)_((global_)?scale\w*|zero_point)|_proj\.[kv]_bias)$"
)
_LAYER = re.compile(r"\b(?:layers?|h)\.(\d+)\.")
_BESIDE_THE_TEXT_MODEL = re.compile(r"vis(ion|ual)|image|audio|speech|projector|connector|(^|\.)mtp[._]")


def is_spare(name: str, tensor: StoredTensor | None) -> bool:
    """AutoGPTQ writes a bias of zeros for every layer, and compressed-tensors wrote zero points for symmetric ones."""
    if tensor and name.endswith((".bias", ".weight_zero_point")) and not tensor.read().float().any():
        return True
    return bool(_SPARE.search(name))


def first_stray(tensors: Mapping[str, StoredTensor], used: Set[str], layers: int, generates: bool) -> str | None:
    """Returns an unread tensor that belongs to a part of the model that runs, if there is one.

    The parts that don't run are towers for other media, layers beyond the config's count (such as those for multi-token
    prediction), and heads for other tasks. Those heads are top-level modules of which nothing is read.
    """
    running = {name.partition(".")[0] for name in used}
    for name in sorted(tensors.keys() - used):
        layer = _LAYER.search(name)
        if _BESIDE_THE_TEXT_MODEL.search(name[: layer.start()] if layer else name):
            continue
        if layer:
            runs = int(layer[1]) < layers
        else:  # a tied LM head reads the embeddings, and so would lose only its bias
            runs = name.partition(".")[0] in running or (generates and name == "lm_head.bias")
        if runs and not is_spare(name, tensors[name]):
            return name
    return None
