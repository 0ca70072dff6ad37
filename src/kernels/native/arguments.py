"""Gives the fields of each op's C++ struct. The struct and its kernel have the op's name."""

from typing import get_args

from typing_extensions import assert_never

from .. import ops
from .fetching import Fetching

_ENUMS = {
    "activation": ops.Activation,
    "by": ops.Lookup,
    "mode": ops.Pooling,
    "rule": ops.ScanRule,
    "scoring": ops.Scoring,
}


def fields_of(op: ops.Kernel, fetching: Fetching, expert_scratch: dict[str, object]) -> dict[str, object]:
    own = dict(vars(op))
    own |= {name: get_args(kind).index(own[name]) for name, kind in _ENUMS.items() if name in own}
    match op:
        case ops.Embed():
            return own | {"lookups": op.indices.width if op.indices else 1}
        case ops.HashNgrams():
            return own | {"width": op.out.width, "longest": op.longest}
        case ops.EmbedBag() | ops.Affine():
            return own | {"width": op.out.width, "x_width": op.x.width}
        case ops.ReadRows():
            return own | {"width": op.out.width}
        case ops.WriteRows():
            return own | {"width": op.table.width, "x_width": op.x.width}
        case ops.Norm():
            return own | {"width": op.out.width, "per_logit_row": op.out.per_logit_row, "gathers": op.gathers}
        case ops.Pool():
            return own | {"width": op.out.width}
        case ops.Linear():
            own["matrix"] = own.pop("weight")
            prefetched = {"following": fetching.following[op.weight], "warming": fetching.warming.get(op.weight)}
            return own | prefetched | {"per_logit_row": op.out.per_logit_row, "heads": 1}
        case ops.HeadLinear():
            return own | {"heads": len(op.weights)}
        case ops.Copy():
            return own | {"out_width": op.out.width, "x_width": op.x.width}
        case ops.RopeTable():
            return own | {"count": op.frequencies.size}
        case ops.Rotate():
            return own | {"width": op.x.width, "pairs": op.angles.width // 2}
        case ops.Mix():
            streams = {"outputs": op.out.width // op.size, "inputs": op.x.width // op.size}
            return own | streams | {"weights_width": op.weights.width if op.weights else 0}
        case ops.StreamWeights():
            return own | {"width": op.x.width}
        case ops.Similarity():
            return own | {"runs": op.out.width, "size": op.x.width // op.out.width, "floor": ops.SIMILARITY_FLOOR}
        case ops.Gate():
            sizes = {"gate_width": op.gate.width if op.gate else 0, "norm_size": op.norm.size if op.norm else 0}
            return own | sizes | {"width": op.x.width}
        case ops.WriteCache():
            pairs = op.angles.width // 2 if op.angles else 0
            return own | {"rotated_pairs": pairs, "qkv_width": op.qkv.width, "written_heads": op.written_heads}
        case ops.Attention():
            return own | {"qkv_width": op.qkv.width, "biases_a_head": op.biases_a_head}
        case ops.Compress():
            return own | {"size": op.out.width, "overlaps": op.overlaps}
        case ops.Select():
            return own | {"width": op.chosen.width, "heads": op.heads}
        case ops.SparseAttention():
            return own | {"qkv_width": op.qkv.width, "chosen_width": op.chosen.width if op.chosen else 0}
        case ops.Convolve():
            return own | {"channels": op.x.width, "taps": op.taps}
        case ops.Scan():
            heads, key_size, value_size = op.state.shape
            return own | {"heads": heads, "key_size": key_size, "value_size": value_size, "eps": ops.UNIT_LENGTH_EPS}
        case ops.Route():
            return own | {"experts": op.scores.width, "top_k": op.chosen.width}
        case ops.Experts():
            return own | {"count": len(op.up), "top_k": op.top_k} | expert_scratch
        case _:
            assert_never(op)
