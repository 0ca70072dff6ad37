"""Gives the fields of each op's C++ struct. The struct and its kernel have the op's name."""

from typing import get_args

from typing_extensions import assert_never

from .. import ops
from .fetching import Fetching

_ENUMS = {"activation": ops.Activation, "by": ops.Lookup, "mode": ops.Pooling}


def fields_of(op: ops.Kernel, fetching: Fetching, expert_scratch: dict[str, object]) -> dict[str, object]:
    own = dict(vars(op))
    own |= {name: get_args(kind).index(own[name]) for name, kind in _ENUMS.items() if name in own}
    match op:
        case ops.Embed():
            return own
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
        case ops.Gate():
            sizes = {"gate_width": op.gate.width if op.gate else 0, "norm_size": op.norm.size if op.norm else 0}
            return own | sizes | {"width": op.x.width}
        case ops.WriteCache():
            pairs = op.angles.width // 2 if op.angles else 0
            return own | {"rotated_pairs": pairs, "qkv_width": op.qkv.width, "written_heads": op.written_heads}
        case ops.Attention():
            return own | {"qkv_width": op.qkv.width, "biases_a_head": op.biases_a_head}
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
