"""N-gram lookup proposes what followed a request's latest tokens when they last appeared."""

from array import array

from ..jobs.protocol import Job
from .payoff import DraftLengths, Payoff
from .proposer import Proposer, StepReport

_MATCH_LENGTHS = (8, 4, 2)


class NgramProposer(Proposer):
    def __init__(self, is_cautious: bool, shortest_match: int = 2) -> None:
        """If it `is_cautious`, it drafts only while that saves time."""
        self._payoff = Payoff() if is_cautious else None
        self._match_lengths = [length for length in _MATCH_LENGTHS if length >= shortest_match]
        self._texts: dict[Job, bytearray] = {}
        self._lengths = DraftLengths()

    def is_ready(self, running: int) -> bool:
        return not self._payoff or self._payoff.allows(running)

    def propose(self, job: Job, most: int) -> list[int]:
        tokens, text = job.sequence.tokens, self._texts.setdefault(job, bytearray())
        text += array("i", tokens[len(text) // 4 :]).tobytes()
        for length in self._match_lengths:
            at = text.rfind(text[-4 * length :], 0, len(text) - 4)
            if at >= 0 and at % 4 == 0:
                # A match near the end means that the text is looping, so the draft repeats the loop.
                start, count = at // 4 + length, min(most, self._lengths.of(job))
                return (tokens[start : start + count] * count)[:count]
        return []

    def foresees(self, job: Job) -> bool:
        return bool(self.propose(job, 1))

    def judge(self, job: Job, drafted: int, accepted: int) -> None:
        self._lengths.judge(job, drafted, accepted)

    def account(self, report: StepReport, is_author: bool) -> None:
        if self._payoff:
            self._payoff.account(report, is_author)

    def forget(self, job: Job) -> None:
        self._texts.pop(job, None)
        self._lengths.forget(job)
