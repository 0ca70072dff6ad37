"""The LoRA adapters that requests may name, and how many open requests use each."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ...errors import InvalidRequest
from ...params import OWN_ADAPTER


@dataclass(eq=False)
class Adapter:
    slot: int  # the number by which the back end knows it
    digest: str
    users: int = 0
    on_unused: Callable[[], None] | None = None  # it is set when the adapter is withdrawn


class AdapterTable:
    """Any thread may call this. A request that names no adapter gets the model's own, if the model is an adapter."""

    def __init__(self) -> None:
        self._named: dict[str, Adapter] = {}
        self._lock = threading.RLock()

    def digests(self) -> dict[str, str]:
        with self._lock:
            return {name: adapter.digest for name, adapter in self._named.items()}

    def names(self) -> list[str]:
        return [name for name in self.digests() if name != OWN_ADAPTER]

    def add(self, name: str, adapter: Adapter) -> None:
        with self._lock:
            self._named[name] = adapter

    def find(self, name: str | None) -> Adapter | None:
        with self._lock:
            if name is not None and name not in self._named:
                loaded = ", ".join(map(repr, self.names())) or "none"
                raise InvalidRequest(f"No adapter named {name[:80]!r} is loaded. Those that are: {loaded}.")
            return self._named.get(name or OWN_ADAPTER)

    def acquire(self, name: str | None) -> Adapter | None:
        with self._lock:
            if adapter := self.find(name):
                adapter.users += 1
            return adapter

    def release(self, adapter: Adapter) -> None:
        with self._lock:
            adapter.users -= 1
            if adapter.on_unused and not adapter.users:
                adapter.on_unused()

    def withdraw(self, name: str, on_unused: Callable[[Adapter], None]) -> None:
        """No later request gets this adapter. `on_unused` is called once the requests that have it have ended."""
        if not isinstance(name, str) or not name:
            raise InvalidRequest(f"An adapter's name is a string that is not empty, not {name!r}.")
        with self._lock:
            adapter = self.acquire(name)
            assert adapter
            del self._named[name]
            adapter.on_unused = partial(on_unused, adapter)
            self.release(adapter)
