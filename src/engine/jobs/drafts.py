"""Speculation: guesses that the text will go on as it did the last time these tokens appeared."""

from array import array
from dataclasses import dataclass, field

from ..scheduling.sequence import Schedule
from .protocol import Job

_MATCH_LENGTHS = (8, 4, 2)
_LONGEST_DRAFT = 16
_MOST_RUNNING = 8  # a larger batch is bound by arithmetic, where a draft costs as much as it saves
_REST_STEPS = 200


@dataclass
class _History:
    tokens: bytearray = field(default_factory=bytearray)
    length: int = 1  # of the next draft


class Drafter:
    """When `cautious`, it keeps an account of the time that drafts save, and rests when that is overdrawn."""

    def __init__(self, cautious: bool) -> None:
        self.drafted = self.accepted = 0
        self._cautious = cautious
        self._histories: dict[Job, _History] = {}
        self._plain_seconds: dict[int, float] = {}  # of a step without drafts, by batch size
        self._saved_steps = 0.0
        self._resting = 0

    def active(self, running: int) -> bool:
        return not self._cautious or (not self._resting and running in self._plain_seconds)

    def propose(self, job: Job, most: int) -> list[int]:
        if not job.may_draft:
            return []
        tokens = job.sequence.tokens
        history = self._histories.setdefault(job, _History())
        text = history.tokens
        text += array("i", tokens[len(text) // 4 :]).tobytes()
        for length in _MATCH_LENGTHS:
            at = text.rfind(text[-4 * length :], 0, len(text) - 4)
            if at >= 0 and at % 4 == 0:
                # A match near the end is a loop, so the draft repeats it.
                start, count = at // 4 + length, min(most, history.length)
                return (tokens[start : start + count] * count)[:count]
        return []

    def judge(self, job: Job, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        history = self._histories[job]
        history.length = min(_LONGEST_DRAFT, 2 * history.length + 1) if accepted == drafted else accepted + 1

    def account(self, step: Schedule, new_tokens: int, seconds: float) -> None:
        batch = len(step.shares)
        self._resting = max(0, self._resting - 1)
        reads_prompt = any(share.span.start + 1 < share.sequence.prompt_length for share in step.shares)
        if not 0 < batch <= _MOST_RUNNING or reads_prompt:
            return
        plain = self._plain_seconds.get(batch, seconds)
        if step.tokens == batch:
            self._plain_seconds[batch] = 0.7 * plain + 0.3 * seconds
            return
        self._saved_steps = min(8, self._saved_steps + new_tokens / batch - seconds / max(plain, 1e-9))
        if self._saved_steps < -2:
            self._saved_steps = 0
            self._resting = _REST_STEPS

    def forget(self, job: Job) -> None:
        self._histories.pop(job, None)
