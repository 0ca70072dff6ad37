"""The step loop: it reads the inbox, plans, runs and collects a step, and tells the callers."""

import contextlib
import heapq
import itertools
import logging
import queue
import time
import weakref
from dataclasses import dataclass
from typing import TypeAlias

from ..errors import RequestFailed, RequestTimeout, caused_by, describe
from ..histogram import Latencies
from ..kernels.step import BLOCK_TOKENS, Draws
from ..results import Completion, Stats
from .devices.runner import Handle, Runner, is_out_of_memory
from .jobs.drafts import Drafter
from .jobs.generation import Job
from .jobs.sampler import UNUSED_DRAW
from .scheduling.scheduler import Scheduler
from .scheduling.sequence import Plan, State
from .scheduling.swap_policy import SwapPolicy
from .tickets import Register, Signal, Ticket, ring

logger = logging.getLogger("headrace")

# A job to run; a ticket that has a timeout or was abandoned; an error that ends the engine; or None to stop.
Message: TypeAlias = Job | Ticket | Exception | None
_STEPS_BEFORE_REGROWTH = 256
_MESSAGES_A_STEP = 4096


@dataclass
class _Flight:
    plan: Plan
    handle: Handle | None = None


class StepLoop:
    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        register: Register,
        inbox: "queue.SimpleQueue[Message]",
        swap_policy: SwapPolicy,
        drafter: Drafter | None,
    ) -> None:
        self.runner, self.scheduler, self.register, self.inbox = runner, scheduler, register, inbox
        self.latencies = Latencies()
        self._swap_policy, self._drafter = swap_policy, drafter
        self._jobs: dict[Ticket, Job] = {}
        self._deadlines: list[tuple[float, int, weakref.ref[Ticket]]] = []
        self._serial = itertools.count()
        self._flights: list[_Flight] = []
        self._ended: list[tuple[Ticket, Completion]] = []
        self._signals: list[Signal] = []
        self._suspects: list[Job] = []  # of a failed step. Each runs alone next.
        self._full_budget, self._regrow_at = scheduler.max_tokens, 0
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = 0

    def run(self) -> None:
        """Returns when told to stop, and raises if the engine can't go on."""
        while self._read_inbox():
            self._expire()
            if self._jobs or self._flights:
                try:
                    self.step()
                except Exception as error:
                    self._recover(error)
            self._tell_callers()

    def step(self) -> None:
        scheduler, drafter = self.scheduler, self._drafter
        drafting = drafter if drafter and drafter.active(len(scheduler.running)) else None
        alone = self._suspects[-1] if self._suspects else None
        scheduler.prefer_swap = self._swap_policy.prefers_swap(scheduler.steps)
        plan = scheduler.plan(drafting.propose if drafting else None, alone)
        previous = list(self._flights)
        if plan:
            self._flights.append(flight := _Flight(plan))
            self._note_starts(plan)
            flight.handle = handle = self.runner.launch(plan.work)
        for earlier in previous:
            self._collect(earlier)
        if plan:
            self.runner.sample(handle, self._draws(plan))
            if not self.runner.runs_ahead or alone or (drafting and drafting.expects_drafts(plan)):
                self._collect(flight)
        if alone:
            self._suspects.pop()
        if scheduler.max_tokens < self._full_budget and scheduler.steps >= self._regrow_at:
            self._set_budget(2 * scheduler.max_tokens)

    def _note_starts(self, plan: Plan) -> None:
        for share in plan.shares:
            job = share.sequence
            assert isinstance(job, Job)
            if job.started is None:
                job.started = time.monotonic()
                self._prompt_tokens += job.prompt_length
                self._cached_tokens += job.cached or 0
                self.register.leave_queue(job.ticket)

    def _draws(self, plan: Plan) -> Draws:
        draws = Draws()
        for share in plan.shares:
            job = share.sequence
            assert isinstance(job, Job)
            if job.state is not State.ENDED:
                try:
                    job.add_draws(draws, share)
                    continue
                except Exception as error:
                    self._end(job, _failed(error))
            draws.rows += UNUSED_DRAW * (share.row + share.span.logit_rows - len(draws))
        return draws

    def _collect(self, flight: _Flight) -> None:
        plan, handle = flight.plan, flight.handle
        assert handle
        sampled = self.runner.collect(handle)
        now, before = time.monotonic(), self._generated_tokens
        for share in plan.shares:
            job = share.sequence
            assert isinstance(job, Job)
            if job.state is State.ENDED:
                continue
            try:
                new = job.take(share, sampled)
            except Exception as error:
                self._end(job, _failed(error), poisoned=True)
                continue
            self.scheduler.commit(share, new)
            if share.drafts and self._drafter:
                self._drafter.judge(job, len(share.drafts), len(new) - 1)
            if new:
                self._hand_over(job, len(new), now)
            if job.finish_reason:
                self._end(job)
        del self._flights[0]
        self.scheduler.settle(plan, swapped=handle.swap_error is None)
        seconds = time.perf_counter() - handle.started - handle.swap_seconds
        self._swap_policy.observe(plan, handle, seconds, self.scheduler.steps)
        if self._drafter:
            self._drafter.account(plan, self._generated_tokens - before, seconds)

    def _hand_over(self, job: Job, count: int, now: float) -> None:
        ticket = job.ticket
        self._generated_tokens += count
        if job.first_token is None:
            job.first_token = now
            self.latencies.first_token.observe(now - ticket.created)
        else:
            self.latencies.between_tokens.observe((now - job.last_token) / count, count)
        job.last_token = now
        if ticket.tokens is not None:
            ticket.tokens.extend(job.latest(count))
            self._signals.append(ticket.signal)
            if ticket.signal.deserted and not job.finish_reason:
                ticket.abandoned = True
                self.inbox.put(ticket)

    def _end(self, job: Job, error: Exception | None = None, poisoned: bool = False) -> None:
        self.scheduler.end(job, poisoned)
        del self._jobs[job.ticket]
        if self._drafter:
            self._drafter.forget(job)
        self._ended.append((job.ticket, job.complete(error)))

    def _give_up(self, ticket: Ticket, error: Exception) -> None:
        if job := self._jobs.get(ticket):
            self._end(job, error)
        else:
            self._ended.append((ticket, ticket.failure(error)))
        self._close_ended()

    def _close_ended(self) -> None:
        for ticket, completion in self._ended:
            self._signals += self.register.close(ticket, completion)
        self._ended.clear()

    def _tell_callers(self) -> None:
        self._close_ended()
        ring(self._signals)
        self._signals.clear()

    def _read_inbox(self) -> bool:
        """Sleeps here while there is nothing to do. Returns whether to go on."""
        timeout = min(max(0.0, self._deadlines[0][0] - time.monotonic()), 3600) if self._deadlines else None
        with contextlib.suppress(queue.Empty):
            for count in range(_MESSAGES_A_STEP):
                message = self.inbox.get(not (count or self._jobs or self._flights), timeout)
                if message is None:
                    return False
                if isinstance(message, Exception):
                    raise message
                self._receive(message)
        return True

    def _receive(self, message: Job | Ticket) -> None:
        ticket = message.ticket if isinstance(message, Job) else message
        if ticket.completion:
            return
        if ticket.abandoned:
            self._give_up(ticket, RequestFailed("The request was cancelled."))
        elif isinstance(message, Job):
            self._jobs[ticket] = message
            self.scheduler.add(message, ticket.params.priority or 0, ticket.arrival)
        elif ticket.params.timeout:
            if len(self._deadlines) > 2 * len(self.register.open) + 1024:
                self._deadlines = sorted(entry for entry in self._deadlines if entry[2]() in self.register.open)
            heapq.heappush(
                self._deadlines, (ticket.created + ticket.params.timeout, next(self._serial), weakref.ref(ticket))
            )

    def _expire(self) -> None:
        while self._deadlines and self._deadlines[0][0] <= time.monotonic():
            ticket = heapq.heappop(self._deadlines)[2]()
            if ticket and not ticket.completion:
                job = self._jobs.get(ticket)
                stage = (
                    f"after {len(job.tokens) - job.prompt_length:,} tokens" if job and job.started else "in the queue"
                )
                message = (
                    f"The request's timeout of {ticket.params.timeout:g} s passed {stage}. Raise it, or send less."
                )
                self._give_up(ticket, RequestTimeout(message))

    def _recover(self, error: Exception) -> None:
        """After a failed step: shrink it if memory ran out, or else find the request that caused it."""
        plans = [flight.plan for flight in self._flights]
        if not plans:
            raise error  # from the scheduler itself
        self._flights.clear()
        self.scheduler.abandon(plans)
        self.runner.check(error)
        jobs = dict.fromkeys(share.sequence for plan in plans for share in plan.shares)
        tokens = max(plan.tokens for plan in plans)
        if is_out_of_memory(error) and tokens > 1:
            logger.warning("A step of %d tokens ran out of memory. Retrying with %d.", tokens, tokens // 2)
            self._set_budget(tokens // 2)
        elif not self._suspects:
            logger.warning("A step failed (%s). Retrying its requests one at a time.", describe(error))
            self._suspects = [job for job in reversed(jobs) if isinstance(job, Job)]
        elif (culprit := self._suspects.pop()).state is not State.ENDED:
            self._end(culprit, _failed(error), poisoned=True)

    def _set_budget(self, tokens: int) -> None:
        self.scheduler.max_tokens = min(tokens, self._full_budget)
        self._regrow_at = self.scheduler.steps + _STEPS_BEFORE_REGROWTH

    def stats(self, kv_tokens_total: int) -> Stats:
        """Safe from any thread: it only reads counters."""
        scheduler, register, drafter = self.scheduler, self.register, self._drafter
        preempted = scheduler.preempted
        return Stats(
            running=len(scheduler.running),
            waiting=max(0, len(register.queued) + preempted - scheduler.swapped),
            swapped=scheduler.swapped,
            kv_tokens_total=kv_tokens_total,
            kv_tokens_used=min(scheduler.pool.used * BLOCK_TOKENS, kv_tokens_total),
            preemptions=scheduler.preemptions,
            swap_outs=scheduler.swap_outs,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            generated_tokens=self._generated_tokens,
            computed_tokens=scheduler.computed_tokens,
            recomputed_tokens=scheduler.recomputed_tokens,
            drafted_tokens=drafter.drafted if drafter else 0,
            accepted_tokens=drafter.accepted if drafter else 0,
            steps=scheduler.steps,
            finished=register.finished,
            failed=register.failed,
            cancelled=register.cancelled,
        )


def _failed(error: Exception) -> Exception:
    if isinstance(error, RequestFailed):
        return error.with_traceback(None)
    return caused_by(RequestFailed(f"The request failed while it ran ({describe(error)})."), error)
