"""The scripted engine gives each request the next reply of a script, and records what it was asked."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakKeyDictionary

from typing_extensions import Unpack

from ...config import EngineConfig
from ...engine.requests.tasks import GenerateTask
from ...engine.requests.ticket import Ticket
from ...engine.runtime.service import Service
from ...errors import InvalidConfig, InvalidRequest, RequestFailed
from ...keywords import EngineOptions
from ...params import Request
from ..engine import AsyncEngine

if TYPE_CHECKING:
    from ...engine.runtime.loaded import Loaded, Wiring

# A text, a ToolCall, an exception, a value to write as JSON, or a list of texts and calls that make one reply.
Reply: TypeAlias = Any
Script: TypeAlias = Iterable[Reply] | Callable[[Request], Reply]


class _ScriptedService(Service):
    def __init__(self, config: EngineConfig, script: Script, delay: float, asked: list[Request]) -> None:
        super().__init__("scripted", config)
        self._script = script if callable(script) else iter(script)
        self._delay = delay
        self._asked = asked
        self._replies: WeakKeyDictionary[Ticket[Any], Callable[[], Reply]] = WeakKeyDictionary()

    def submit(self, ticket: Ticket[Any]) -> None:
        """Replies are dealt here, in the order of the calls. Requests are prepared in any order."""
        task, script = ticket.task, self._script
        self.require()
        if not isinstance(task, GenerateTask):
            raise InvalidRequest("A scripted engine only generates. It has no probabilities or vectors to give.")
        request = Request(task.prompt, task.params, task.id, task.metadata)
        self._asked.append(request)
        if callable(script):
            self._replies[ticket] = lambda: script(request)
        else:
            reply = next(script, RequestFailed(f"The script has no reply left for request {len(self._asked):,}."))
            self._replies[ticket] = lambda: reply
        super().submit(ticket)

    def _load(self, wiring: "Wiring", resources: ExitStack) -> "Loaded":
        from .assembly import assemble

        return assemble(self.config, wiring, lambda ticket: self._replies.pop(ticket)(), self._delay)


class ScriptedEngine(AsyncEngine):
    """`requests` lists what the engine has been asked, in order."""

    def __init__(self, replies: Script, delay: float = 0.0, **options: Unpack[EngineOptions]) -> None:
        if isinstance(replies, str | bytes | dict) or not (callable(replies) or isinstance(replies, Iterable)):
            raise InvalidConfig(f"replies must be a list or a function, not {type(replies).__name__}.")
        if inspect.iscoroutinefunction(replies):
            raise InvalidConfig("replies runs on a worker thread, so it must be a plain function, not an async one.")
        if not isinstance(delay, int | float) or not 0 <= delay <= 3600:
            raise InvalidConfig(f"delay must be a number of seconds from 0 to 3,600, not {delay!r}.")
        self.requests: list[Request] = []
        self._script, self._delay = replies, delay
        super().__init__("scripted", **options)

    def _make_service(self) -> Service:
        return _ScriptedService(self.config, self._script, self._delay, self.requests)


def scripted_engine(replies: Script, *, delay: float = 0.0, **options: Unpack[EngineOptions]) -> ScriptedEngine:
    """Returns an `AsyncEngine` with no model. Each token takes `delay` seconds.

    `replies` is a list with a reply for each request, or a function from a `Request` to its reply.
    """
    return ScriptedEngine(replies, delay, **options)
