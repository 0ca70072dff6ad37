"""The step loop reads its inbox, schedules a step, runs it, collects its tokens, and wakes the callers."""

import contextlib
import heapq
import itertools
import logging
import queue
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from ...errors import InvalidRequest, RequestFailed, RequestTimeout, caused_by, describe, is_out_of_memory
from ...histogram import Latencies
from ...kernels.step import UNUSED_DRAW, Draws, Sampled
from ...kernels.storage import BLOCK_TOKENS
from ...results import Stats
from ...sizes import round_up
from ..jobs.logits_processors import Drawn
from ..jobs.protocol import Finished, Job
from ..requests.admission import OpenRequests
from ..requests.signals import Signal, wake_waiters
from ..requests.ticket import Call, Ticket
from ..scheduling.scheduler import Scheduler
from ..scheduling.sequence import Schedule, Sequence
from ..scheduling.swap_policy import SwapPolicy
from ..speculation.drafter import Drafter
from .cache_size import CacheGrowth
from .disk_cache import DiskCache

if TYPE_CHECKING:
    from ..devices.runner import Handle, Runner
    from ..images.encoder import ImageEncoder
    from ..weights.store import WeightStore

logger = logging.getLogger("headrace")


@dataclass
class Command:
    """Work on the engine itself, which the loop does when no step is uncollected. It must not raise."""

    run: Callable[[], None]


# A message is a job to run, a ticket that has a timeout or was abandoned, a call that no longer holds the weights, a
# token that was drawn aside, a command, an error that ends the engine, or None to stop.
Message: TypeAlias = Job | Ticket[Any] | Call | Drawn | Command | Exception | None
_STEPS_BEFORE_REGROWTH = 256
_MESSAGES_A_STEP = 4096


@dataclass
class _Flight:
    """A step that has been launched and not yet collected."""

    schedule: Schedule
    begun: float
    handle: "Handle | None" = None


class StepLoop:
    def __init__(
        self,
        runner: "Runner",
        scheduler: Scheduler,
        weights: "WeightStore",
        requests: OpenRequests,
        validate: Callable[[Ticket[Any], Finished], None],
        inbox: "queue.SimpleQueue[Message]",
        swap_policy: SwapPolicy,
        drafter: Drafter | None,
        encoder: "ImageEncoder | None",
        disk: DiskCache | None = None,
    ) -> None:
        self.encoder = encoder
        if encoder:
            scheduler.features = encoder.features
        self._jobs_with_images = 0
        self.disk = disk
        if disk:
            scheduler.awaits_disk = disk.is_awaited_by
        self._awaits_worker = False  # nothing can run until another thread has an image, a prefix or a token ready
        self.runner = runner
        self.scheduler = scheduler
        self._weights = weights
        self._requests = requests
        self._validate = validate  # it runs the user's validators and span exporters elsewhere, and closes the ticket
        self.inbox = inbox
        self.latencies = Latencies()
        self._swap_policy = swap_policy
        self.drafter = drafter
        self._cache_growth = CacheGrowth(runner, scheduler)
        self._was_short = False  # whether the last step was short of blocks
        self.jobs: dict[Sequence, Job] = {}
        self._by_ticket: dict[Ticket[Any], Job] = {}
        self._deadlines: list[tuple[float, int, weakref.ref[Ticket[Any]]]] = []
        self._serial = itertools.count()
        self._flights: list[_Flight] = []
        self._ended: list[tuple[Ticket[Any], Finished]] = []
        self._signals: list[Signal] = []
        self._suspects: list[Sequence] = []  # the sequences of a failed step, which are retried one at a time
        self._after_begun: list[Callable[[], None]] = []
        self._holders: set[Call] = set()  # calls that hold the weights and have begun
        self._full_budget = scheduler.max_tokens
        self._regrow_at = 0
        self._collected_at = 0.0
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0

    def run(self) -> None:
        """Returns when told to stop, and raises if the engine can't go on."""
        try:
            while self._read_inbox():
                self._expire()
                if self._has_work:
                    self._attempt(self.step)
                self._run_after_begun()
                self._tell_callers()
                if self.disk and not self._weights.asleep and self.disk.exchange():
                    self._awaits_worker = False
            self.flush_to_disk()
        finally:
            self._tell_callers()  # some tickets are closed already, and nobody else would wake their callers

    def flush_to_disk(self) -> None:
        if self.disk and not self._weights.asleep:
            self.disk.flush()

    def after_begun(self, command: Callable[[], None]) -> None:
        """Runs `command` once every request that has begun has ended, and holds the others back until then.

        A call that holds the weights counts as one request. If `command` raises, the engine fails.
        """
        self._after_begun.append(command)
        admitted = (job.ticket.call for job in self.jobs.values() if job.sequence.cached is not None)
        self._holders |= {call for call in admitted if call.holds_weights}
        holders = frozenset(self._holders)
        self.scheduler.hold_newcomers(exempt=lambda sequence: self.jobs[sequence].ticket.call in holders)
        self._requests.exempt(holders)

    @property
    def has_begun_requests(self) -> bool:
        """Any thread may read this while the engine sleeps."""
        return bool(self.scheduler.preempted or self._holders)

    def _run_after_begun(self) -> None:
        if not self._after_begun or self._holders or self.scheduler.first_in_rank():
            return
        self._attempt(self._collect_all)
        if not self.scheduler.first_in_rank():  # one that was being swapped out may be back
            self._tell_callers()
            while self._after_begun:
                self._after_begun.pop(0)()
            self.scheduler.release_newcomers()
            self._requests.exempt(())

    @property
    def _has_work(self) -> bool:
        return bool(self.jobs or self._flights) and not self._weights.asleep

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._recover(error)

    def _collect_all(self) -> None:
        for flight in list(self._flights):
            self._collect(flight)

    def step(self) -> None:
        scheduler, drafter, begun = self.scheduler, self.drafter, time.perf_counter()
        if hopeless := self._cache_growth.grow(self._was_short):
            return self._end(self.jobs[hopeless[0]], hopeless[1])
        spent = self._encode_images() if self._jobs_with_images else 0
        drafting = bool(drafter and drafter.begin(scheduler.running, self.jobs, is_idle=not self._flights))
        alone = self._suspects[-1] if self._suspects else None
        scheduler.prefer_swap = self._swap_policy.prefers_swap(scheduler.steps)
        schedule = scheduler.schedule(self._propose if drafting else None, alone, spent)
        self._was_short = schedule.short_of_blocks
        previous = list(self._flights)
        self._awaits_worker = not (schedule or previous) and self._expects_worker()
        if schedule:
            self._flights.append(flight := _Flight(schedule, begun))
            self._note_starts(schedule)
            if drafter:
                drafter.complete(schedule)
            flight.handle = handle = self.runner.launch(schedule.work)
        for earlier in previous:
            self._collect(earlier)
        if schedule:
            self.runner.sample(handle, self._draws(schedule))
            if drafter:
                drafter.follow(schedule)
            if not self.runner.runs_ahead or alone or (drafter and drafter.foresees_drafts(schedule, self.jobs)):
                self._collect(flight)
        if alone:
            self._suspects.pop()
        if scheduler.max_tokens < self._full_budget and scheduler.steps >= self._regrow_at:
            self._set_budget(2 * scheduler.max_tokens)

    def _expects_worker(self) -> bool:
        if (self.encoder and self.encoder.is_waiting) or (self.disk and self.disk.is_fetching):
            return True
        return any(each.draws_aside and each.computed == len(each.tokens) for each in self.scheduler.running)

    def _encode_images(self) -> int:
        """Gives the vision encoder up to half of a step's budget, and returns what it spent."""
        assert self.encoder
        outcome = self.encoder.advance(self.scheduler.running, max(1, self.scheduler.max_tokens // 2))
        if isinstance(outcome, int):
            return outcome
        sequence, error = outcome
        self._end(self.jobs[sequence], error if isinstance(error, InvalidRequest) else _failed(error))
        return 0

    def _propose(self, sequence: Sequence, most: int) -> list[int]:
        job = self.jobs.get(sequence)
        return self.drafter.propose(job, most) if job and self.drafter else []

    def _note_starts(self, schedule: Schedule) -> None:
        for scheduled in schedule.batch:
            if not scheduled.decodes and (ticket := self.jobs[scheduled.sequence].ticket).started is None:
                ticket.started = time.monotonic()
                ticket.weights_version = ticket.adapter.version if ticket.adapter else self._weights.version
                self._prompt_tokens += scheduled.sequence.prompt_length
                self._cached_tokens += scheduled.sequence.cached or 0
                self._requests.leave_queue(ticket)
                if ticket.call.holds_weights:
                    self._holders.add(ticket.call)

    def _draws(self, schedule: Schedule) -> Draws:
        draws = Draws()
        for scheduled in schedule.batch:
            if job := self.jobs.get(scheduled.sequence):
                try:
                    job.add_draws(draws, scheduled)
                    continue
                except Exception as error:
                    self._end(job, _failed(error))
            draws.rows += UNUSED_DRAW * (scheduled.row + scheduled.span.logit_rows - len(draws))
        return draws

    def _collect(self, flight: _Flight) -> None:
        schedule, handle = flight.schedule, flight.handle
        assert handle
        sampled = self.runner.collect(handle)
        generated_before = self._generated_tokens
        self._take_all(schedule, sampled, time.monotonic())
        del self._flights[0]
        self.scheduler.settle(schedule, swapped=handle.swap_error is None)
        seconds = time.perf_counter() - handle.started - handle.swap_seconds
        if handle.swap_error:
            self._swap_policy.observe_failure(handle.swap_error, self.scheduler.steps)
        else:
            self._swap_policy.observe(schedule, seconds, handle.swap_seconds, self.scheduler.steps)
        if self.drafter:
            # A step that was launched ahead is not charged for its wait behind the one before.
            since, self._collected_at = max(flight.begun, self._collected_at), time.perf_counter()
            self.drafter.account(schedule, self._generated_tokens - generated_before, self._collected_at - since)

    def _take_all(self, schedule: Schedule, sampled: Sampled, now: float) -> None:
        """Gives each job its sampled tokens, and ends those that have finished."""
        jobs, commit = self.jobs, self.scheduler.commit
        # Nearly all requests get the same number of tokens in a step, so they are accounted for in groups.
        by_count: defaultdict[int, list[Ticket[Any]]] = defaultdict(list)
        for scheduled in schedule.batch:
            if (job := jobs.get(scheduled.sequence)) is None:
                continue
            try:
                new = job.take(scheduled, sampled)
            except Exception as error:
                self._end(job, _failed(error), poisoned=True)
                continue
            commit(scheduled, new)
            by_count[len(new)].append(ticket := job.ticket)
            if not scheduled.decodes:  # a plain decode has no drafts, and never yields a request's first token
                if scheduled.drafts and self.drafter:
                    self.drafter.judge(job, len(scheduled.drafts), len(new) - 1)
                if new:
                    self._note_first_token(ticket, now)
            if job.finished:
                self._end(job)
        for count, tickets in by_count.items():
            if count:
                self._note_tokens(tickets, count, now)

    def _take_drawn(self, drawn: Drawn) -> None:
        job, now = drawn.job, time.monotonic()
        if job.sequence not in self.jobs:
            return
        try:
            job.sequence.tokens.append(job.take_drawn(drawn.outcome))
        except Exception as error:
            return self._end(job, _failed(error))
        self._note_first_token(job.ticket, now)
        self._note_tokens([job.ticket], 1, now)
        if job.finished:
            self._end(job)

    def _note_first_token(self, ticket: Ticket[Any], now: float) -> None:
        if ticket.first_token is None:
            ticket.first_token = now
            self.latencies.first_token.observe(now - ticket.created)

    def _note_tokens(self, tickets: list[Ticket[Any]], count: int, now: float) -> None:
        """Records that each of the tickets has `count` new tokens, and marks their streams to be woken."""
        self._generated_tokens += count * len(tickets)
        for last_token, requests in Counter(map(attrgetter("last_token"), tickets)).items():
            if last_token:  # a first token has no gap before it
                self.latencies.between_tokens.observe((now - last_token) / count, count * requests)
        signals = self._signals
        for ticket in tickets:
            ticket.last_token = now
            if ticket.tokens is not None:
                signals.append(signal := ticket.signal)
                if signal.deserted and ticket in self._by_ticket:
                    ticket.abandoned = True
                    self.inbox.put(ticket)

    def _end(self, job: Job, error: Exception | None = None, poisoned: bool = False) -> None:
        self.scheduler.end(job.sequence, poisoned)
        del self.jobs[job.sequence], self._by_ticket[job.ticket]
        if self.drafter:
            self.drafter.forget(job)
        if self.disk:
            self.disk.end(job.sequence)
        if job.sequence.images and self.encoder:
            self._jobs_with_images -= 1
            if not self._jobs_with_images:
                self.encoder.rest()
        self._ended.append((job.ticket, job.complete(error)))

    def _give_up(self, ticket: Ticket[Any], error: Exception) -> None:
        if job := self._by_ticket.get(ticket):
            self._end(job, error)
        else:
            self._ended.append((ticket, Finished(ticket.failure(error))))
        self._close_ended()

    def _close_ended(self) -> None:
        for ticket, finished in self._ended:
            if finished.validate or ticket.observer:
                self._validate(ticket, finished)
            else:
                self._signals += self._requests.close(ticket, finished.result)
        self._ended.clear()

    def _tell_callers(self) -> None:
        self._close_ended()
        wake_waiters(self._signals)
        self._signals.clear()

    def _read_inbox(self) -> bool:
        """Sleeps here while there is nothing to do. Returns whether to go on."""
        timeout = min(max(0.0, self._deadlines[0][0] - time.monotonic()), 3600) if self._deadlines else None
        is_busy = self._has_work and not self._awaits_worker
        self._awaits_worker = False
        with contextlib.suppress(queue.Empty):
            for count in range(_MESSAGES_A_STEP):
                message = self.inbox.get(not (count or is_busy), timeout)
                if message is None:
                    return False
                if isinstance(message, Exception):
                    raise message
                if isinstance(message, Command):
                    self._attempt(self._collect_all)
                    self._tell_callers()
                    message.run()
                    self._run_after_begun()
                elif isinstance(message, Drawn):
                    self._take_drawn(message)
                elif isinstance(message, Call):
                    message.holds_weights = False
                    self._holders.discard(message)
                else:
                    self._receive(message)
        return True

    def _receive(self, message: Job | Ticket[Any]) -> None:
        ticket = message if isinstance(message, Ticket) else message.ticket
        if ticket.result:
            return
        if ticket.abandoned:
            self._give_up(ticket, RequestFailed("The request was cancelled."))
        elif not isinstance(message, Ticket):
            self.jobs[message.sequence] = self._by_ticket[ticket] = message
            self._jobs_with_images += bool(message.sequence.images)
            self.scheduler.add(message.sequence, ticket.rank)
        elif timeout := ticket.task.params.timeout:
            if len(self._deadlines) > 2 * len(self._requests.open) + 1024:
                self._deadlines = sorted(entry for entry in self._deadlines if entry[2]() in self._requests.open)
            heapq.heappush(self._deadlines, (ticket.created + timeout, next(self._serial), weakref.ref(ticket)))

    def _expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            ticket = heapq.heappop(self._deadlines)[2]()
            if ticket and not ticket.result:
                stage = "in the queue"
                job = self._by_ticket.get(ticket)
                if job and job.sequence.awaits_images and job.sequence in self.scheduler.running:
                    stage = "while images were being encoded"
                elif job and ticket.started:
                    stage = f"after {len(job.sequence.tokens) - job.sequence.prompt_length:,} tokens"
                message = (
                    f"The request's timeout of {ticket.task.params.timeout:g} s passed {stage}. Raise it, or send less."
                )
                self._give_up(ticket, RequestTimeout(message))

    def _recover(self, error: Exception) -> None:
        """Retries a failed step with fewer tokens if memory ran out, or else request by request, to find its cause."""
        schedules = [flight.schedule for flight in self._flights]
        if not schedules:
            raise error  # from the scheduler itself
        self._flights.clear()
        if self.drafter:
            self.drafter.abandon()
        self.scheduler.abandon(schedules)
        self.runner.check(error)
        sequences = dict.fromkeys(scheduled.sequence for each in schedules for scheduled in each.batch)
        tokens = max(each.tokens for each in schedules)
        is_whole = tokens > self.scheduler.max_tokens or any(sequence.indivisible for sequence in sequences)
        may_shrink = len(sequences) > 1 or not is_whole
        if is_out_of_memory(error) and tokens > 1 and may_shrink:
            logger.warning("A step of %d tokens ran out of memory. Retrying with %d.", tokens, tokens // 2)
            self._set_budget(tokens // 2)
        elif not self._suspects:
            logger.warning("A step failed (%s). Retrying its requests one at a time.", describe(error))
            self._suspects = list(reversed(sequences))
        elif culprit := self.jobs.get(self._suspects.pop()):
            self._end(culprit, _failed(error), poisoned=True)

    def _set_budget(self, tokens: int) -> None:
        self.scheduler.max_tokens = min(tokens, self._full_budget)
        self._regrow_at = self.scheduler.steps + _STEPS_BEFORE_REGROWTH

    @property
    def blocks_held(self) -> int:
        pool = self.scheduler.cache.pool
        return pool.touched if self.runner.takes_blocks_on_touch else pool.size

    def stats(self, kv_tokens_total: int) -> Stats:
        """Any thread may call this, since it only reads counters."""
        scheduler = self.scheduler
        requests = self._requests
        drafter = self.drafter
        preempted, pool = scheduler.preempted, scheduler.cache.pool
        return Stats(
            running=len(scheduler.running),
            waiting=max(0, len(requests.queued) + preempted - scheduler.swapped),
            swapped=scheduler.swapped,
            kv_tokens_total=kv_tokens_total,
            kv_tokens_used=min(round_up(kv_tokens_total, BLOCK_TOKENS) * pool.used // pool.planned, kv_tokens_total),
            kv_bytes_held=0 if self._weights.asleep else self.blocks_held * scheduler.cache.layout.block_bytes,
            preemptions=scheduler.preemptions,
            swap_outs=scheduler.swap_outs,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            computed_tokens=scheduler.computed_tokens,
            recomputed_tokens=scheduler.recomputed_tokens,
            encoded_image_tokens=self.encoder.encoded_tokens if self.encoder else 0,
            drafted_tokens=drafter.drafted if drafter else 0,
            accepted_tokens=drafter.accepted if drafter else 0,
            steps=scheduler.steps,
            finished=requests.finished,
            failed=requests.failed,
            cancelled=requests.cancelled,
        )


def _failed(error: Exception) -> Exception:
    if isinstance(error, RequestFailed):
        return error.with_traceback(None)
    return caused_by(RequestFailed(f"The request failed while it ran ({describe(error)})."), error)
