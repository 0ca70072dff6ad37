"""A draft head proposes from the model's own hidden states: a multi-token prediction head, or Gemma 4's assistant.

It drafts after the step is scheduled, since it writes its keys and values to that step's blocks. It samples each draft
with the random number that the model will use there, so a head that agrees with the model is accepted at any
temperature.
"""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...errors import describe
from ...kernels.step import FIRST_AXIS, LAST_SEEN, TABLE_ROW, Draws, ImageTokens, Span, text_words
from ..jobs.generation import Generation
from ..jobs.protocol import Job
from ..scheduling.sequence import Schedule, ScheduledSequence, Sequence, Status
from .payoff import DraftCount
from .proposer import Proposer, StepReport

if TYPE_CHECKING:
    from ..devices.runner import Runner

logger = logging.getLogger("headrace")


class HeadProposer(Proposer):
    def __init__(self, is_cautious: bool, runner: "Runner", most_rows: int) -> None:
        """If it `is_cautious`, it makes no drafts while they lose time. A step has at most `most_rows` of logits."""
        head = runner.spec.recording.head
        assert head
        self.count = DraftCount(least=0 if is_cautious else 1)
        self._runner = runner
        self._most_rows = most_rows
        self._has_cache = bool(head.follow)  # without one, every draft attends from the last computed position
        self._groups = [group for group in runner.spec.layout.groups for _ in range(group.tables)]
        self._last_step: list[ScheduledSequence] = []  # the device still has its rows' hidden states
        self._last_spans: dict[Sequence, ScheduledSequence] = {}
        self._drafts = self._drafting = 0
        self._has_given_nan = self._is_broken = False

    @property
    def has_failed(self) -> bool:
        return self._has_given_nan or self._is_broken

    def is_ready(self, running: int) -> bool:
        self._drafts = min(self.count.choose(running), self._most_rows // running - 1) if running else 0
        self._last_spans = {each.sequence: each for each in self._last_step} if self._drafts > 0 else {}
        return self._drafts > 0 and not self._is_broken

    def _hidden_row(self, sequence: Sequence) -> int | None:
        """Returns the last step's row of logits that the sequence's newest token was sampled from."""
        last, position = self._last_spans.get(sequence), len(sequence.tokens) - 2
        if not last or not 0 < last.span.end - position <= last.span.logit_rows:
            return None
        return last.row + last.span.logit_rows - (last.span.end - position)

    def propose(self, job: Job, most: int) -> list[int]:
        position = len(job.sequence.tokens) - 2
        # A sliding window may just have given back a page that this position still sees.
        has_moved = any(group.first_page(position) != group.first_page(position + 1) for group in self._groups)
        return [] if has_moved or self._hidden_row(job.sequence) is None else [0] * min(most, self._drafts)

    def complete(self, step: Schedule, jobs: Mapping[Sequence, Job]) -> None:
        own = [each for each in step.batch if each.sequence in jobs]
        self._drafting = len(own) if len(own) == sum(bool(each.drafts) for each in step.batch) else -1
        rows = [self._hidden_row(each.sequence) or 0 for each in own]
        try:
            for index in range(self._drafts):
                if going := [(each, row) for each, row in zip(own, rows) if index < len(each.drafts)]:
                    own, rows = [each for each, _ in going], list(range(len(going)))
                    self._draft(going, index, jobs)
        except Exception as error:
            self._give_up(error)

    def _draft(self, going: list[tuple[ScheduledSequence, int]], index: int, jobs: Mapping[Sequence, Job]) -> None:
        draws = Draws()
        for each, _ in going:
            job = jobs[each.sequence]
            assert isinstance(job, Generation)
            job.sampler.add_draw(draws, len(each.sequence.tokens) + index, None)
        tokens = self._runner.draft([self._span(each, row, index) for each, row in going], draws)
        if min(tokens) < 0 and not self._has_given_nan:
            logger.warning("The draft head's logits are NaN or infinite. Answers go on without those drafts.")
            self._has_given_nan = True
        for (each, _), token in zip(going, tokens):
            each.drafts[index] = each.span.tokens[index - len(each.drafts)] = max(token, 0)

    def _span(self, scheduled: ScheduledSequence, row: int, index: int) -> Span:
        span, last = scheduled.span, len(scheduled.sequence.tokens) - 2
        position = last + index if self._has_cache else last
        words = text_words(position, position + 1, span.rope_shift)
        words[TABLE_ROW], words[LAST_SEEN] = row, last
        words[FIRST_AXIS:] += 0 if self._has_cache else 1  # an assistant stands at the newest token
        tables = list(span.tables)
        for number, group in enumerate(self._groups):
            if group.window:
                tables[number] = tables[number][group.first_page(position) - group.first_page(span.start) :]
        token = span.tokens[index - len(scheduled.drafts) - 1]
        return Span(position, [token], tables, 1, images=ImageTokens(words))

    def follow(self, step: Schedule) -> None:
        self._last_step = step.batch
        if self._has_cache and step.batch and not self._is_broken:
            try:
                self._runner.follow(list(map(_with_successors, step.batch)))
            except Exception as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        logger.warning("The draft head failed (%s). Answers go on without it.", describe(error))
        self._is_broken = True
        self._runner.backend.reset()

    def judge(self, job: Job, drafted: int, accepted: int) -> None:
        self.count.judge(drafted, accepted)

    def account(self, report: StepReport, is_author: bool) -> None:
        self.count.account(report, self._drafting)
        self._drafting = 0

    def forget(self, job: Job) -> None:
        if self._last_step and all(each.sequence.status is Status.ENDED for each in self._last_step):
            self._last_step, self._last_spans = [], {}  # an idle engine keeps nobody's tokens

    def sleep(self) -> None:
        self._last_step = []

    def wake(self) -> None:
        self._is_broken = False


def _with_successors(scheduled: ScheduledSequence) -> Span:
    """Replaces each token of a span by the next. Where that is being sampled now, the device fills it in."""
    span = scheduled.span
    tokens = scheduled.sequence.tokens[span.start + 1 : span.end + 1]
    end_row = scheduled.row + span.logit_rows
    tokens += [-1 - row for row in range(end_row - len(span.tokens) + len(tokens), end_row)]
    return Span(span.start, tokens, span.tables, span.logit_rows, span.drafts, draft_states=span.draft_states)
