"""These functions connect an engine to other libraries. Each library is an optional extra, imported on first use."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal, overload

from ...errors import InvalidRequest
from ..extras import require
from ..session import Session

if TYPE_CHECKING:
    from anthropic import Anthropic, AsyncAnthropic
    from openai import AsyncOpenAI, OpenAI
    from prometheus_client.registry import Collector
    from starlette.applications import Starlette

    from ..blocking import Engine
    from ..engine import AsyncEngine
    from .evaluation import HeadraceLM


def _session_of(engine: object) -> Session:
    if not isinstance(session := getattr(engine, "session", None), Session):
        raise InvalidRequest(f"This takes an AsyncEngine or an Engine, not {type(engine).__name__}.")
    return session


@overload
def openai_client(engine: "AsyncEngine | Engine", *, blocking: Literal[False] = False) -> "AsyncOpenAI": ...


@overload
def openai_client(engine: "AsyncEngine | Engine", *, blocking: Literal[True]) -> "OpenAI": ...


def openai_client(engine: "AsyncEngine | Engine", *, blocking: bool = False) -> "AsyncOpenAI | OpenAI":
    """Returns an `openai` client whose requests go to this engine in process, with no socket."""
    require("openai", "openai")
    from openai import AsyncOpenAI, OpenAI

    from ..http.transport import client_settings

    settings = client_settings(_session_of(engine), blocking)
    settings["base_url"] += "v1"
    return OpenAI(**settings) if blocking else AsyncOpenAI(**settings)


@overload
def anthropic_client(engine: "AsyncEngine | Engine", *, blocking: Literal[False] = False) -> "AsyncAnthropic": ...


@overload
def anthropic_client(engine: "AsyncEngine | Engine", *, blocking: Literal[True]) -> "Anthropic": ...


def anthropic_client(engine: "AsyncEngine | Engine", *, blocking: bool = False) -> "AsyncAnthropic | Anthropic":
    """Returns an `anthropic` client whose requests go to this engine in process, with no socket."""
    require("anthropic", "anthropic")
    from anthropic import Anthropic, AsyncAnthropic

    from ..http.transport import client_settings

    settings = client_settings(_session_of(engine), blocking)
    return Anthropic(**settings) if blocking else AsyncAnthropic(**settings)


def asgi_app(
    engine: "AsyncEngine | Engine | Mapping[str, AsyncEngine | Engine]",
    *,
    api_key: str | Mapping[str, str] | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
) -> "Starlette":
    """Returns an ASGI app that serves OpenAI's and Anthropic's APIs. Mount it, or run it under a server.

    `engine` may map model names to engines, and `api_key` may map tenant names to keys.

    Without `api_key`, the app answers only to IP addresses, this machine's own names and `allowed_hosts`. Web pages
    from other origins may call it only if they are in `allowed_origins`.
    """
    require("starlette", "serve")
    require("prometheus_client", "serve")
    from ..http.access import Access
    from ..http.asgi import make_app
    from .prometheus import JoinedCollector

    engines = engine if isinstance(engine, Mapping) else {_session_of(engine).model: engine}
    if not engines or not all(isinstance(name, str) and name for name in engines):
        raise InvalidRequest("A mapping of engines needs at least one, and each needs a name.")
    sessions = {name: _session_of(each) for name, each in engines.items()}
    return make_app(sessions, Access(api_key, allowed_hosts, allowed_origins), JoinedCollector(sessions.values()))


def lm_eval_model() -> "type[HeadraceLM]":
    """Returns the model class for lm-eval, and registers it there as "headrace"."""
    require("lm_eval", "eval")
    from .evaluation import HeadraceLM

    return HeadraceLM


def prometheus_collector(engine: "AsyncEngine | Engine") -> "Collector":
    """Returns a collector of the engine's metrics, to pass to a Prometheus registry's `register`."""
    require("prometheus_client", "prometheus")
    from .prometheus import EngineCollector

    return EngineCollector.of(_session_of(engine))
