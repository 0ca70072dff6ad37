"""What any back end needs in order to run a step in eager torch. The transformers fallback uses it too."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...sizes import MiB
from ..backend import BackendSpec
from ..memory import total_bytes
from ..ops import Attention
from ..step import Draws, Limits, Sampled, Span
from ..storage import State
from .attention import KEYS_AT_ONCE
from .sampling import sample


def eager_scratch_bytes(spec: BackendSpec, limits: Limits) -> int:
    """Estimates the buffers and torch's temporaries, of which there is one for nearly every result."""
    heads = max((op.heads for op in spec.recording.ops if isinstance(op, Attention)), default=64)
    scores = 16 * heads * limits.tokens * min(limits.context, KEYS_AT_ONCE)
    state = max((each.floats for each in spec.storage if isinstance(each, State)), default=0)
    buffers = sum((1 if buffer.rows else 4) * total_bytes([each]) for buffer, each in spec.buffer_specs(limits).items())
    return buffers + scores + 64 * state + 32 * MiB


class EagerStep:
    """Holds the current step's inputs as tensors, and the last sampled tokens, which a span may refer to."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_sampled: list[int] = []
        self.spans: list[Span] = []
        self.tokens = self.positions = self.logit_rows = torch.empty(0)

    def begin(self, spans: list[Span]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        logit_rows: list[int] = []
        for span in spans:
            tokens += [token if token >= 0 else max(self._last_sampled[-1 - token], 0) for token in span.tokens]
            positions += range(span.start, span.end)
            logit_rows += range(len(tokens) - span.logit_rows, len(tokens))
        self.spans = spans
        self.tokens, self.positions, self.logit_rows = (
            torch.tensor(values, device=self._device) for values in (tokens, positions, logit_rows)
        )

    def sample(self, logits: Tensor, draws: Draws) -> Callable[[], Sampled]:
        result = sample(logits, draws)
        self._last_sampled = result.tokens
        return lambda: result
