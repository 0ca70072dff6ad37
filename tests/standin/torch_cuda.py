"""`torch.cuda` for the stand-in card. A tensor on it is a host tensor whose memory the card has been told of."""

import collections
import contextlib
import itertools
import threading
import time
import weakref
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.standin.card import SHARED_BYTES, Use

CUDA = torch.device("cuda", 0)
_aten = torch.ops.aten
_WAITING = (_aten._local_scalar_dense, _aten.equal, _aten.nonzero, _aten.masked_select)  # the host needs their result
_TAKING_HOST_TENSORS = (_aten.copy_, _aten.index, _aten.index_put_)
_thread = threading.local()
card = None


def _current():
    return getattr(_thread, "stream", card.default_stream)


class Event:
    def __init__(self, enable_timing=False):
        self._clock = collections.Counter()

    def record(self, stream=None):
        with card.call("EventRecord"):
            card.forbid_in_capture("an event was recorded")
            self._clock, self._time = (stream.own if stream else _current()).clock.copy(), time.perf_counter()

    def query(self):
        with card.call("EventQuery"):
            return card.has_finished(self._clock)

    def synchronize(self):
        with card.call("EventSynchronize"):
            card.wait_for(self._clock)

    def elapsed_time(self, end):
        if not end.query():
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


class Stream:
    def __init__(self, device=None, own=None):
        self.own = own or next(self.pool)
        self.cuda_stream = self.own.handle
        self.device = CUDA

    def __eq__(self, other):
        return self.own is other.own

    def record_event(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        with card.call("StreamWaitEvent"):
            card.forbid_in_capture("a stream waited for an event")
            self.own.clock |= event._clock

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def synchronize(self):
        with card.call("StreamSynchronize"):
            card.synchronize([self.own])


def _set_stream(stream):
    _thread.stream = stream.own


@contextlib.contextmanager
def _on_stream(stream):
    before, _thread.stream = _current(), stream.own
    try:
        yield
    finally:
        _thread.stream = before


def _synchronize(device=None):
    with card.call("CtxSynchronize"):
        card.synchronize(list(card.streams.values()))


def _memory(device=None):
    with card.call("MemGetInfo"):
        return card.memory - card.held_bytes("device"), card.memory


def _allocation(tensor):
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        return None
    storage = tensor.untyped_storage()
    return getattr(storage, "allocation", None) or card.find(storage.data_ptr())


def _is_on_card(tensor):
    return isinstance(tensor, Tensor) and getattr(tensor.untyped_storage(), "is_on_card", False)


def _adopt(tensor, kind):
    storage = tensor.untyped_storage()
    storage.is_on_card = kind == "device"
    with card.call("MemAlloc" if kind == "device" else "MemHostAlloc", storage.nbytes()):
        if kind == "device" and card.held_bytes(kind) + storage.nbytes() > card.memory:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if storage.nbytes():
            storage.allocation = card.allocate(storage.data_ptr(), storage.nbytes(), kind, _current())
            weakref.finalize(storage, card.drop, storage.allocation)
    return tensor


def _use(tensor, writes):
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1
    return Use(_allocation(tensor), writes, tensor.data_ptr(), tensor.data_ptr() + reach * tensor.itemsize)


def _submit(what, read, written):
    stream = _current()
    if stream.capture:
        card.violation(f"torch's {what} was captured, and torch does not know of the capture")
    pairs = [(each, False) for each in read] + [(each, True) for each in written]
    uses = [_use(tensor, writes) for tensor, writes in pairs if tensor.numel() and _allocation(tensor)]
    card.submit(stream, what, uses)
    return uses


def _copy(to, source, non_blocking=False):
    """Unless the host's side is pinned and the copy does not block, the host waits for the stream."""
    host = next((each for each in (to, source) if not _is_on_card(each)), None)
    pinned = host is not None and host.numel() and _allocation(host)
    card.finish_transfers(lambda use: use.allocation is pinned and use.overlaps(_use(host, True)))
    to.copy_(source)
    uses = _submit("a copy" if host is None else "a download" if host is to else "an upload", [source], [to])
    if host is None:
        return to
    if not (pinned and non_blocking):
        card.wait_for(_current().clock)
        return to
    (use,) = (each for each in uses if each.allocation is pinned)
    memory = pinned.bytes[use.start - pinned.start : use.end - pinned.start]
    copied = memory.copy()
    if host is to:
        memory[:] = 0xFF  # until the host has waited

    def finish(kept_alive=host):
        if use.writes:
            memory[:] = copied
        elif (memory != copied).any():
            card.violation("the host wrote to pinned memory while an upload may still have been reading it")

    card.begin_transfer(use, finish)
    return to


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class _Operations(TorchDispatchMode):
    """Tells the card what each of torch's operations reads and writes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = list(_tensors([*args, *kwargs.values()]))
        is_known = any(_is_on_card(each) or _allocation(each) for each in given)
        if func.is_view or getattr(_thread, "is_making", False) or not is_known:
            return func(*args, **kwargs)
        schema = func._schema.arguments
        named = dict(zip((each.name for each in schema), args)) | kwargs
        written = list(
            _tensors(named.get(each.name) for each in schema if each.alias_info and each.alias_info.is_write)
        )
        what = func.overloadpacket.__name__
        with card.call(what):
            if not any(map(_is_on_card, given)):
                for use in (_use(each, any(each is other for other in written)) for each in given if _allocation(each)):
                    use.what = f"the host's {what}"
                    card.check_order(use)
                return func(*args, **kwargs)
            if func.overloadpacket is _aten.copy_:
                return _copy(*args, **kwargs)
            if func.overloadpacket not in _TAKING_HOST_TENSORS and any(x.ndim and not _is_on_card(x) for x in given):
                raise RuntimeError(f"Expected all tensors to be on the same device, in {what}")
            result = func(*args, **kwargs)
            made = [_adopt(each, "device") for each in _tensors([result]) if not _is_on_card(each)]
            _submit(what, given, written + made)
            if func.overloadpacket in _WAITING:
                card.wait_for(_current().clock)
            return result


def _make(func, args, kwargs, kind):
    _thread.is_making = True
    try:
        tensor = func(*args, **kwargs | {"device": "cpu"})
    finally:
        _thread.is_making = False
    if kind:
        _adopt(tensor, kind)
    if kind == "device" and "empty" not in func.__name__:
        with card.call(func.__name__):
            _submit(func.__name__, [], [tensor])
    return tensor


def _move(tensor, device, dtype=None, non_blocking=False):
    to_card = torch.device(device).type == "cuda"
    if to_card == _is_on_card(tensor):
        return tensor.to(dtype or tensor.dtype)
    moved = _make(torch.empty_like, [tensor], {"dtype": dtype}, "device" if to_card else None)
    return moved.copy_(tensor, non_blocking)


class _Placement(TorchFunctionMode):
    """Decides which tensors are on the card, and says so when asked."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if args and _is_on_card(args[0]):
            answers = {Tensor.device.__get__: CUDA, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
            if func in answers:
                return answers[func]
            if func is Tensor.numpy:
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            if func in (Tensor.tolist, Tensor.__repr__, Tensor.cpu):
                return func(_move(args[0], "cpu"))
        if func is Tensor.cuda:
            return _move(args[0], CUDA)
        if func is Tensor.to:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(
                *args[1:], **{k: v for k, v in kwargs.items() if k != "copy"}
            )
            device = CUDA if any(map(_is_on_card, args[1:])) else device
            if device and device.type != "meta" and (device.type == "cuda" or _is_on_card(args[0])):
                return _move(args[0], device, dtype, non_blocking)
        if kwargs.pop("pin_memory", False):
            return _make(func, args, kwargs, "pinned")
        if kwargs.get("device") is not None and (place := torch.device(kwargs["device"]).type) != "meta":
            return _make(func, args, kwargs, "device" if place == "cuda" else None)
        return func(*args, **kwargs)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def install(installed):
    global card
    card = installed
    Stream.pool = itertools.cycle(card.pool)

    def properties(device=None):
        major, minor = divmod(card.capability, 10)
        return SimpleNamespace(
            name=card.name, major=major, minor=minor, total_memory=card.memory, warp_size=32,
            multi_processor_count=card.multiprocessors, shared_memory_per_block_optin=SHARED_BYTES[card.capability],
        )  # fmt: skip

    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_device_properties=properties,
        get_device_name=lambda device=None: card.name,
        get_device_capability=lambda device=None: divmod(card.capability, 10),
        mem_get_info=_memory,
        memory_allocated=lambda device=None: card.memory - _memory()[0],
        memory_reserved=lambda device=None: card.memory - _memory()[0],
        empty_cache=lambda: card.forbid_in_capture("torch's cache was emptied"),
        synchronize=_synchronize,
        Event=Event,
        Stream=Stream,
        ExternalStream=lambda handle, device=None: Stream(own=card.streams[handle]),
        current_stream=lambda device=None: Stream(own=_current()),
        default_stream=lambda device=None: Stream(own=card.default_stream),
        set_stream=_set_stream,
        stream=_on_stream,
    )
    torch.Generator = _Generator
    torch._C._cuda_getCurrentRawStream = lambda device: _current().handle

    # torch keeps its modes for each thread.
    begin = threading.Thread._bootstrap_inner

    def begin_with_modes(thread):
        with _Placement(), _Operations():
            begin(thread)

    threading.Thread._bootstrap_inner = begin_with_modes
    _Placement().__enter__()
    _Operations().__enter__()
