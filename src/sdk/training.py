"""Changes what a running engine serves: its adapters, and its weights."""

import os
from functools import partial
from typing import Any

from ..errors import InvalidConfig
from .session import Session


async def load_adapter(session: Session, name: str, source: str | os.PathLike[str]) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidConfig(f"An adapter's name must be a string that is not empty, not {name!r}.")
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InvalidConfig(f"An adapter's source must be a hub name or a folder, not {source!r}.")
    adapters = (await session.loaded()).adapters
    ready = await session.aside(partial(adapters.prepare, os.fspath(source)), size=0, slow=True)
    await session.between_steps(partial(adapters.load, {name: ready}))


async def unload_adapter(session: Session, name: str) -> None:
    """If the wait is cancelled, it is still unloaded once its last request has ended."""
    await session.wait_while_running(*(await session.loaded()).adapters.withdraw(name))


async def update_weights(session: Session, named_tensors: Any) -> None:
    loaded = await session.loaded()
    pending = await session.aside(partial(loaded.updates.stage, named_tensors), size=0, slow=True)
    try:
        await session.between_steps(partial(loaded.updates.begin, pending))
        # Asleep, requests that have begun can't end. The update then follows them, after waking.
        loop = loaded.loop
        await session.wait_while_running(
            pending.signal, lambda: not pending.new or (loop.asleep and loop.scheduler.preempted)
        )
    finally:
        pending.is_awaited = False
    if pending.error:
        raise pending.error
