"""A card's memory, streams and events, and the rules for using them.

Work is done at once, but counts as running until the host has waited for it. Each stream has a vector clock, so a use
of memory that is not ordered after another is reported whether or not it would have gone wrong this time.
"""

import bisect
import collections
import contextlib
import ctypes
import itertools
import threading
from dataclasses import dataclass, field

import numpy as np

# Bytes of shared memory for one program, by compute capability.
SHARED_BYTES = {75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}
_TORCHS_STREAMS = 32  # which it hands out in turn, to anybody


class Refusal(RuntimeError):
    """A call that a real driver would fail. `status` is the name of its error."""

    def __init__(self, status):
        super().__init__(f"CUDA error: {status}")
        self.status = status


@dataclass(eq=False)
class Stream:
    handle: int
    clock: collections.Counter = field(default_factory=collections.Counter)  # the work that its next is ordered after
    capture: "Capture | None" = None


@dataclass
class Capture:
    thread: int
    launches: list = field(default_factory=list)
    is_invalid: bool = False


@dataclass(eq=False)
class Allocation:
    start: int
    end: int
    kind: str  # "device", "pinned" by torch, or "registered" with the driver
    stream: Stream
    uses: "list[Use]" = field(default_factory=list)  # that may still be running
    is_live: bool = True

    def __post_init__(self):
        self.bytes = np.frombuffer((ctypes.c_char * (self.end - self.start)).from_address(self.start), np.uint8)


@dataclass
class Use:
    """Of the bytes from `start` to `end`, or only of those at `addresses`."""

    allocation: Allocation
    writes: bool
    start: int
    end: int
    addresses: list | None = None
    what: str = ""
    stream: Stream | None = None
    tick: int = 0

    def overlaps(self, other):
        if self.end <= other.start or other.end <= self.start:
            return False
        listed = [np.concatenate(each.addresses) for each in (self, other) if each.addresses]
        if len(listed) == 2:
            return np.intersect1d(*(each // 4 for each in listed)).size > 0
        start, end = max(self.start, other.start), min(self.end, other.end)
        return all(((each >= start) & (each < end)).any() for each in listed)


@dataclass
class Transfer:
    """A copy to or from pinned memory. `finish` runs once the host knows that it is over."""

    use: Use
    finish: object


class Card:
    def __init__(self, capability, name="Stand-in", memory=4 << 30):
        self.capability, self.name, self.memory = capability, name, memory
        self.multiprocessors = 2
        self.driver_version = 12080
        self.violations = []
        self.calls = collections.Counter()
        self.hooks = {}  # by a call's name. One runs before the call, and may raise a Refusal.
        self.defects = set()  # the ways in which it computes wrongly: see `Launch`
        self.handles = itertools.count(0x1000)
        self.default_stream = Stream(0)
        self.streams = {0: self.default_stream}
        self.pool = [self.new_stream() for _ in range(_TORCHS_STREAMS)]
        self.owned = {}  # graphs, by handle
        self._finished = collections.Counter()  # as far as the host knows
        self._allocations, self._starts = [], []
        self._dropped = collections.deque()
        self._transfers = []
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def call(self, name, *details):
        if hook := self.hooks.get(name):
            hook(*details)
        with self._lock:
            self.calls[name] += 1
            while self._dropped:
                self.free(self._dropped.popleft())
            yield

    def violation(self, message):
        if message not in self.violations:
            self.violations.append(message)

    def new_stream(self):
        stream = Stream(next(self.handles))
        self.streams[stream.handle] = stream
        return stream

    def forbid_in_capture(self, what):
        for stream in self.streams.values():
            if stream.capture and stream.capture.thread == threading.get_ident():
                self.violation(f"{what} during a capture")

    def allocate(self, start, size, kind, stream):
        self.forbid_in_capture(f"{kind} memory was allocated")
        allocation, at = Allocation(start, start + size, kind, stream), bisect.bisect(self._starts, start)
        self._starts.insert(at, start)
        self._allocations.insert(at, allocation)
        return allocation

    def drop(self, allocation):
        """For a finalizer, which may run in the middle of anything."""
        self._dropped.append(allocation)

    def free(self, allocation):
        """torch hands device memory out again at once, to work on the stream that it was allocated for."""
        over = self._finished | allocation.stream.clock if allocation.kind == "device" else self._finished
        for use in allocation.uses:
            if use.tick > over[use.stream] and allocation.kind != "pinned":
                self.violation(f"{allocation.kind} memory was freed while {use.what} may still be using it")
        allocation.is_live = False
        at = self._allocations.index(allocation)
        del self._allocations[at], self._starts[at]

    def find(self, address):
        allocation = self._allocations[at - 1] if (at := bisect.bisect(self._starts, address)) else None
        return allocation if allocation and address < allocation.end else None

    def held_bytes(self, *kinds):
        return sum(each.end - each.start for each in self._allocations if each.kind in kinds)

    def leftovers(self):
        """What a closed engine must not leave."""
        with self.call("leftovers"):
            memory = [f"{each.end - each.start} bytes of {each.kind} memory" for each in self._allocations]
            return memory + [type(each).__name__ for each in self.owned.values()]

    @property
    def busy_streams(self):
        return [each for each in self.streams.values() if each.clock[each] > self._finished[each]]

    def submit(self, stream, what, uses):
        stream.clock |= self._finished
        stream.clock[stream] += 1
        for use in uses:
            use.what, use.stream, use.tick = what, stream, stream.clock[stream]
            self.check_order(use, stream.clock)
        for use in uses:
            use.allocation.uses.append(use)

    def check_order(self, use, clock=None):
        """Without a clock, the use is the host's."""
        clock, earlier = clock or self._finished, use.allocation.uses
        if earlier and earlier[0].tick <= self._finished[earlier[0].stream]:
            earlier[:] = [each for each in earlier if each.tick > self._finished[each.stream]]
        for other in earlier:
            if other.tick > clock[other.stream] and (use.writes or other.writes) and use.overlaps(other):
                ours, theirs = ("writes" if each.writes else "reads" for each in (use, other))
                self.violation(f"{use.what} {ours} memory that {other.what} {theirs} on another stream, in no order")

    def begin_transfer(self, use, finish):
        self._transfers.append(Transfer(use, finish))

    def finish_transfers(self, is_due):
        due = [each for each in self._transfers if is_due(each.use)]
        self._transfers = [each for each in self._transfers if not is_due(each.use)]
        for transfer in due:
            transfer.finish()

    def has_finished(self, clock):
        return all(tick <= self._finished[stream] for stream, tick in clock.items())

    def wait_for(self, clock):
        """On the host."""
        self.forbid_in_capture("the host waited for the device")
        self._finished |= clock
        self.finish_transfers(lambda use: use.tick <= self._finished[use.stream])

    def synchronize(self, streams):
        for stream in streams:
            if stream.capture:
                stream.capture.is_invalid = True
                raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        for stream in streams:
            self.wait_for(stream.clock)
