"""The engine's threads. One loads the model and runs the step loop. Others prepare requests and validate results."""

import atexit
import logging
import os
import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ...config import EngineConfig
from ...errors import EngineClosed, HeadraceError, RequestFailed, caused_by, clear_locals, describe
from ...histogram import Latencies
from ...interrupts import locked
from ...memory_plan import MemoryPlan
from ...params import is_slow_to_prepare
from ...results import Stats
from ..requests.admission import OpenRequests
from ..requests.signals import Signal, wake_waiters
from ..requests.ticket import Call, Ticket
from ..weights.adapters import AdapterTable
from .thread_pool import ThreadPool
from .tracing import trace

if TYPE_CHECKING:
    from ..jobs.logits_processors import Drawn
    from ..jobs.protocol import Finished
    from .loaded import Loaded, Wiring
    from .loop import Message

logger = logging.getLogger("headrace")
EngineState = Literal["new", "starting", "running", "sleeping", "draining", "closed", "failed"]
_QUICK_SIZE = 32768  # larger prompts, and grammars, are prepared on other threads so that they delay no others


class Service:
    _quick_lane: ThreadPool
    _slow_lane: ThreadPool
    _validators: ThreadPool
    _processors: ThreadPool

    def __init__(self, model: str, config: EngineConfig) -> None:
        self.model = model
        self.config = config
        self.state: EngineState = "new"  # it stays "running" during sleep, since requests are still accepted
        self.error: BaseException | None = None
        self.finished = False  # everything has been given back
        self.changed = Signal()
        self.watchers: set[Signal] = set()  # their waiters are also woken when the engine has finished
        self.adapters = AdapterTable()
        self.requests = OpenRequests(config.max_queued, self.adapters, self._dispatch)
        self.loaded: Loaded | None = None
        self.plan: MemoryPlan | None = None  # it outlives `loaded`
        self.latencies = Latencies()
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._last_stats = Stats()
        self._last_weights_version = 0
        self._has_begun = self._stopping = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._main, name="headrace-engine", daemon=True)
        self.lock = threading.RLock()

    @property
    def forked(self) -> bool:
        return self.state != "new" and os.getpid() != self._process

    @property
    def weights_version(self) -> int:
        loaded = self.loaded
        return loaded.weights.version if loaded else self._last_weights_version

    @locked
    def start(self) -> None:
        if self.state == "new":
            self._process = os.getpid()
            self.state = "starting"
            self._thread.start()

    def request_stop(self) -> None:
        """Takes no lock, so a finalizer may call it."""
        self._stopping = True
        self._inbox.put(None)

    @locked
    def stop(self) -> None:
        self.requests.refuse("The engine is closed.")
        self.state = "failed" if self.state == "failed" else "closed"
        self.finished |= not self._has_begun
        self.request_stop()

    @locked
    def drain(self) -> None:
        self.requests.drain()
        self.state = "draining" if self.state == "running" else self.state

    @locked
    def _begin(self) -> bool:
        """Ctrl-C can leave a starting engine with no thread, so closing waits only for one that has got this far."""
        if self.state == "starting":
            self._has_begun = True
            atexit.register(self._stop_at_exit)
        return self._has_begun

    def join(self) -> None:
        if self._has_begun:
            self._thread.join()

    def _stop_at_exit(self) -> None:
        # Python would otherwise free the weights while native threads still read them.
        if not self.forked:
            self.request_stop()
            self._thread.join(30 if self.loaded else 5)

    def check_process(self) -> None:
        if self.forked:
            raise EngineClosed(
                "This engine was started before the process forked, and its threads did not come along. Start an "
                "engine in the child, or use multiprocessing's spawn method."
            )

    def require(self) -> "Loaded":
        self.check_process()
        if (loaded := self.loaded) and self.state in ("running", "draining"):
            return loaded
        if self.state in ("new", "starting"):
            raise EngineClosed("The engine has not started. Use it in `async with` or `with`, or call start() first.")
        raise self.requests.refusal()

    def submit(self, ticket: Ticket[Any]) -> None:
        steps = self.require().loop.scheduler.steps
        trace(ticket, self.model, self.config.trace_content)
        try:
            self.requests.add(ticket, self.config.when_full == "wait", steps)
        except HeadraceError as error:
            ticket.tell_observer(ticket.failure(error))
            raise
        if ticket.task.params.timeout:
            self._inbox.put(ticket)

    def cancel(self, ticket: Ticket[Any]) -> None:
        """Takes no lock, so a finalizer may call it."""
        if not ticket.result:
            ticket.abandoned = True
            self._inbox.put(ticket)

    def release_weights(self, call: Call) -> None:
        """Takes no lock, so a finalizer may call it."""
        if call.holds_weights:
            self._inbox.put(call)

    def run_aside(self, task: Callable[[], None], size: int, slow: bool = False) -> None:
        self._lane(size, slow).run(task)

    def _lane(self, size: int, slow: bool) -> ThreadPool:
        return self._slow_lane if slow or size > _QUICK_SIZE else self._quick_lane

    def run_between_steps(self, task: Callable[[], None]) -> None:
        from .loop import Command

        self._inbox.put(Command(task))

    def _dispatch(self, ticket: Ticket[Any]) -> None:
        lane = self._lane(ticket.task.size, is_slow_to_prepare(ticket.task.params))
        lane.run(partial(self._prepare, ticket), ticket.rank)

    def _prepare(self, ticket: Ticket[Any]) -> None:
        if ticket.result or not (loaded := self.loaded):
            return
        if ticket.abandoned:
            return self._inbox.put(ticket)  # the loop may have heard of it before it was open
        try:
            job = loaded.preparer.prepare(ticket, self._draw_aside)
        except BaseException as error:  # a panic in a Rust library is no Exception
            wake_waiters(self.requests.close(ticket, ticket.failure(for_the_caller(error))))
        else:
            self._inbox.put(job)
            ticket.accepted = True
            if ticket.tokens is not None:  # only a stream's caller may wait for its acceptance
                wake_waiters([ticket.signal])

    def _draw_aside(self, draw: "Callable[[], Drawn]") -> None:
        self._processors.run(lambda: self._inbox.put(draw()))

    def _validate(self, ticket: Ticket[Any], finished: "Finished") -> None:
        def validate_and_close() -> None:
            if finished.validate and not ticket.result:
                finished.validate()
            wake_waiters(self.requests.close(ticket, finished.result))

        self._validators.run(validate_and_close)

    def stats(self) -> Stats:
        loaded = self.loaded
        return loaded.loop.stats(loaded.plan.kv_cache_tokens) if loaded else self._last_stats

    def _checkpoint(self) -> None:
        if self._stopping:
            raise EngineClosed("The engine was closed while it started.")

    def _main(self) -> None:
        if not self._begin():
            return wake_waiters([self.changed])
        try:
            with ExitStack() as resources:
                try:
                    self._load_and_run(resources)
                except BaseException as error:
                    self._fail(error)
                self.stop()
                self.requests.fail_all()
                gone = {"running": 0, "waiting": 0, "swapped": 0, "kv_tokens_used": 0, "kv_bytes_held": 0}
                self._last_stats = Stats(**self.stats().to_dict() | gone)
                self.plan = self.loaded.plan if self.loaded else self.plan
                self._last_weights_version = self.weights_version
                self.loaded = None
        finally:
            while not self._inbox.empty():
                self._inbox.get()
            atexit.unregister(self._stop_at_exit)
            self.finished = True
            wake_waiters([self.changed, *list(self.watchers)])

    def _load(self, wiring: "Wiring", resources: ExitStack) -> "Loaded":
        from . import loading

        with loading.explained(self.model):
            return loading.load(self.model, self.config, wiring, resources)

    def _load_and_run(self, resources: ExitStack) -> None:
        from .loaded import Wiring

        loaded = self._load(
            Wiring(self.requests, self.adapters, self._inbox, self._validate, self._checkpoint), resources
        )
        self._quick_lane = resources.enter_context(closing(ThreadPool("headrace-prepare", most=1)))
        self._slow_lane = resources.enter_context(closing(ThreadPool("headrace-prepare-large", 4, exit_patience=30)))
        self._validators = resources.enter_context(closing(ThreadPool("headrace-validate", most=64)))
        self._processors = resources.enter_context(closing(ThreadPool("headrace-logits", 1024, exit_patience=1)))
        self.loaded = loaded
        self.plan = loaded.plan
        self.latencies = loaded.loop.latencies
        with self.lock:
            self.state = "running" if self.state == "starting" else self.state
        wake_waiters([self.changed])
        loaded.loop.run()

    def _fail(self, error: BaseException) -> None:
        if self.state == "closed":
            return
        if self.loaded:
            logger.error("The engine has failed.", exc_info=error)
        clear_locals(error)  # which hold the weights
        self.error = error
        self.requests.refuse(f"The engine has failed ({describe(error)}). Start a new one.", error)
        self.state = "failed"


def for_the_caller(error: BaseException) -> Exception:
    """Whatever finds a wrong request raises one of our errors. Any other exception is a fault of ours."""
    clear_locals(error)
    if isinstance(error, HeadraceError):
        return error
    return caused_by(RequestFailed(f"The engine failed while it handled the call ({describe(error)})."), error)
