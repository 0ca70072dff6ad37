"""A generation whose logits pass through the user's functions.

A step only copies its logits to the host. Another thread then runs the functions and draws the token, while later steps
go on without the request.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy
from numpy.typing import NDArray

from ...errors import RequestFailed, caused_by, clear_locals, describe
from ...kernels.host_sampling import draw_token
from ...kernels.step import DRAW, NORMALIZER, NOTHING_ALLOWED, Draw, Draws, Sampled
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import MAX_TOP_LOGPROBS
from ...results import Completion
from ..requests.ticket import Ticket
from .generation import Generation, Prepared


class Drawn(NamedTuple):
    """This message takes a token, as a step of one row, from the thread that drew it to the step loop."""

    job: "ProcessedGeneration"
    outcome: Sampled | Exception


class ProcessedGeneration(Generation):
    __slots__ = ("_draw_aside", "_is_drawing")

    def __init__(
        self,
        ticket: Ticket[Completion[Any]],
        prepared: Prepared,
        tokenizer: Tokenizer,
        draw_aside: Callable[[Callable[[], Drawn]], None],
    ) -> None:
        super().__init__(ticket, prepared, tokenizer)
        self.sequence.draws_aside = True
        self._draws_plainly = self._needs_only_ids = False
        self._draw_aside = draw_aside
        self._is_drawing = False  # a preemption may compute the same logits again meanwhile

    @property
    def may_draft(self) -> bool:
        return False

    def _add_draw(self, draws: Draws, position: int) -> None:
        draws.wanted_logits.append(len(draws))
        draws.rows += DRAW.pack(*Draw(target=NORMALIZER, top_count=self.params.top_logprobs))
        draws.wants_top |= self.params.top_logprobs > 0

    def _take_token(self, position: int, sampled: Sampled, row: int) -> int | None:
        if not self._is_drawing:
            self._is_drawing = True
            super()._add_draw(draws := Draws(), position)
            tops = slice(row * MAX_TOP_LOGPROBS, (row + 1) * MAX_TOP_LOGPROBS)
            own = Sampled([], [sampled.logprobs[row]], sampled.top_tokens[tops], sampled.top_logprobs[tops])
            self._draw_aside(partial(self._draw, sampled.logits[row], draws, own))
        return None

    def _draw(self, logits: NDArray[numpy.float32], draws: Draws, own: Sampled) -> Drawn:
        try:
            processed = logits.copy()
            for processor in self.params.logits_processors:
                processed = _apply(processor, list(self._ids), processed)
            token = draw_token(processed, Draw(*DRAW.unpack(draws.rows)), draws)
        except Exception as error:
            clear_locals(error)
            return Drawn(self, error)
        logprobs = [] if token == NOTHING_ALLOWED else [float(logits[token] + numpy.float32(own.logprobs[0]))]
        return Drawn(self, own._replace(tokens=[token], logprobs=logprobs))

    def take_drawn(self, outcome: Sampled | Exception) -> int:
        if isinstance(outcome, Exception):
            raise outcome
        self._is_drawing = False
        super()._take_token(len(self.sequence.tokens), outcome, 0)
        return outcome.tokens[0]


def _apply(processor: Callable[..., object], ids: list[int], logits: NDArray[numpy.float32]) -> NDArray[numpy.float32]:
    import torch

    name = f"The logits processor {getattr(processor, '__name__', type(processor).__name__)}"
    try:
        result = processor(ids, torch.from_numpy(logits))
    except BaseException as error:  # even one that exits
        problem = f"{name} failed on a list of {len(ids):,} ids and a 1-D tensor ({describe(error)})."
        raise caused_by(RequestFailed(problem), error) from error
    if not (isinstance(result, torch.Tensor) and result.is_floating_point() and result.shape == logits.shape):
        got = f"{result.dtype} of shape {list(result.shape)}" if torch.is_tensor(result) else type(result).__name__
        raise RequestFailed(f"{name} must return a float tensor of shape {list(logits.shape)}, and returned {got}.")
    processed = result.detach().to("cpu", torch.float32).numpy().copy()  # it may keep the tensor for its next call
    if not (processed < numpy.inf).all():
        raise RequestFailed(f"{name} returned NaN or +inf. To force a token, set the others to -inf.")
    return processed
