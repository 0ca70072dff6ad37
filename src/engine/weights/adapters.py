"""The LoRA adapters that requests may name, and which requests and bulk calls use each."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import InvalidRequest
from ...interrupts import locked
from ...params import OWN_ADAPTER


class VisionPart(NamedTuple):
    """What an adapter does to the vision encoder."""

    digest: str = ""  # empty if nothing
    problem: str = ""  # why it can't be applied, so that the adapter serves only text


@dataclass(eq=False)
class Adapter:
    slot: int  # the number by which the back end knows it
    digest: str  # of its updates to the decoder
    version: int  # of the weights with this adapter on them
    vision: VisionPart = field(default_factory=VisionPart)
    users: set[object] = field(default_factory=set)
    holds: "set[AdapterHold]" = field(default_factory=set)
    on_idle: "Callable[[Adapter], None] | None" = None  # it is set when the adapter is withdrawn


@dataclass(eq=False)
class AdapterHold:
    """Keeps the adapters that a bulk call has used for its later requests, even if they are unloaded meanwhile.

    Unloading waits for a hold only if it `is_awaited`. The caller of `map` may unload from the loop that reads it.
    """

    is_awaited: bool
    is_over: bool = False
    adapters: dict[str, Adapter] = field(default_factory=dict)


class AdapterTable:
    """Any thread may call this. A request that names no adapter gets the model's own, if the model is an adapter."""

    def __init__(self) -> None:
        self._named: dict[str, Adapter] = {}
        self.withdrawn_names: set[str] = set()
        self._in_use: dict[object, Adapter] = {}  # by user
        self.lock = threading.RLock()

    def digests(self) -> dict[str, str]:
        return {name: adapter.digest for name, adapter in self._named.copy().items()}

    def names(self) -> list[str]:
        return [name for name in self._named.copy() if name != OWN_ADAPTER]

    @locked
    def add(self, name: str, adapter: Adapter, on_idle: Callable[[Adapter], None]) -> None:
        """Any adapter that had the name is withdrawn in the same instant, with `on_idle`."""
        replaced, self._named[name] = self._named.get(name), adapter
        if replaced:
            replaced.on_idle = on_idle
            _tell_if_idle(replaced)

    def find(self, name: str | None) -> Adapter | None:
        adapter = self._named.get(name or OWN_ADAPTER)
        if name is not None and not adapter:
            loaded = ", ".join(map(repr, self.names())) or "none"
            raise InvalidRequest(f"No adapter named {name[:80]!r} is loaded. Those that are: {loaded}.")
        return adapter

    @locked
    def acquire(self, name: str | None, user: object, hold: AdapterHold | None) -> Adapter | None:
        """`release` and `end_hold` undo any part of this, should Ctrl-C cut it short."""
        adapter = (hold.adapters.get(name) if hold and name else None) or self.find(name)
        if adapter:
            self._in_use[user] = adapter
            adapter.users.add(user)
        if adapter and name and hold:
            hold.adapters[name] = adapter
            adapter.holds.add(hold)
            if hold.is_over:  # a finalizer sets this without the lock, and may have found nothing to end
                _end(hold)
        return adapter

    @locked
    def release(self, user: object) -> None:
        if (adapter := self._in_use.pop(user, None)) and user in adapter.users:
            adapter.users.remove(user)
            _tell_if_idle(adapter)

    @locked
    def end_hold(self, hold: AdapterHold) -> None:
        """The hold must be over."""
        _end(hold)

    @locked
    def withdraw(self, name: str, on_idle: Callable[[Adapter], None]) -> None:
        """No later call gets this adapter.

        `on_idle` is called whenever no request and no awaited hold has it. The last time, it has no holds at all.
        """
        if not isinstance(name, str) or not name:
            raise InvalidRequest(f"An adapter's name is a string that is not empty, not {name!r}.")
        adapter = self.find(name)
        assert adapter
        self.withdrawn_names.add(name)
        del self._named[name]
        adapter.on_idle = on_idle
        _tell_if_idle(adapter)


def _end(hold: AdapterHold) -> None:
    while hold.adapters:
        _, adapter = hold.adapters.popitem()
        if hold in adapter.holds:
            adapter.holds.remove(hold)
            _tell_if_idle(adapter)


def _tell_if_idle(adapter: Adapter) -> None:
    if adapter.on_idle and not adapter.users and not any(hold.is_awaited or hold.is_over for hold in adapter.holds):
        adapter.on_idle(adapter)
