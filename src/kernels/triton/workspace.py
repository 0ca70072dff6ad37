"""Sizes the scratch buffers that the Triton kernels need beside the recording's own."""

import torch

from ...params import MAX_TOP_LOGPROBS
from ...sizes import round_up
from .. import ops
from ..backend import BackendSpec
from ..memory import TensorSpec
from ..step import Limits
from .attention_work import MAX_SLOTS, Heads, WorkList
from .sampling import BEST_RUNS
from .tiles import INDEX_PROGRAMS, MAX_PARALLEL_K_ROWS, index_list_size, max_split_k_sums, power_of_two, sampling_runs


class Workspace:
    def __init__(self, spec: BackendSpec, limits: Limits) -> None:
        recording, dtype = spec.recording, spec.numerics.dtype
        linears = [op for op in recording.every_op if isinstance(op, ops.Linear)]
        self.step = spec.step_layout(limits)
        self.top_start = round_up(limits.logit_rows, 4)
        kinds = dict.fromkeys(Heads.of(op) for op in recording.every_op if isinstance(op, ops.Attention))
        self.work_lists = {heads: WorkList(heads, limits) for heads in kinds}
        lists = self.work_lists.values()
        slots = max((MAX_SLOTS * each.heads.kv_heads * each.slot_rows for each in lists), default=1)
        part_sums = max((max_split_k_sums(op.weight) for op in linears), default=0)
        runs = sampling_runs(recording.logit_count or 1)
        buffers: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
            "step": ((self.step.size,), torch.int32),
            "block offsets": ((limits.blocks,), torch.int64),
            "tables": ((self.step.size - self.step.tables + 1,), torch.int64),
            "partials": ((slots, max((power_of_two(each.heads.size) for each in lists), default=1)), torch.float32),
            "sums": ((slots, 2), torch.float32),
            "split-K sums": ((min(limits.tokens, MAX_PARALLEL_K_ROWS) * part_sums + 1,), torch.float32),
            "sampled": ((2, self.top_start * (1 + MAX_TOP_LOGPROBS)), torch.int32),
            "weights": ((limits.logit_rows, recording.logit_count or 1), torch.float32),
            "runs": ((limits.logit_rows, 2, runs["RUNS"]), torch.float32),
            "tiles": ((limits.logit_rows, 2, runs["RUNS"] // runs["TILE_RUNS"]), torch.float32),
            "best runs": ((limits.logit_rows, BEST_RUNS), torch.int32),
            **{each.name: ((each.size,), torch.int32) for each in lists},
        }
        if not spec.numerics.deterministic:
            widest = max(op.weight.rows for op in linears if not op.out.per_logit_row)
            buffers["vendor sums"] = ((limits.tokens * widest,), dtype)
        if budgets := [op.budget for op in recording.every_op if isinstance(op, ops.Select)]:
            programs = max(limits.tokens, INDEX_PROGRAMS)
            buffers["index lists"] = ((programs, 2, index_list_size(max(budgets))), torch.int32)
            buffers["index lengths"] = ((programs,), torch.int32)
        if sizes := recording.expert_sizes():
            assignments = limits.tokens * sizes.top_k
            buffers |= {
                "expert rows": ((sizes.experts, limits.tokens), torch.int32),
                "expert counts": ((sizes.experts,), torch.int32),
                "hidden": ((assignments, sizes.hidden), dtype),
                "results": ((assignments, sizes.width), torch.float32),
            }
        self.buffers = {name: TensorSpec(*each) for name, each in buffers.items()}
