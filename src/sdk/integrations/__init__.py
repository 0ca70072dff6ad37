"""Adapters to other libraries. Each is an optional extra, imported when first used."""

from typing import TYPE_CHECKING, Literal, overload

from ...errors import InvalidRequest
from ..extras import require
from ..session import Session

if TYPE_CHECKING:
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
    """A real OpenAI client whose requests go to this engine, in process and without a socket."""
    require("openai", "openai")
    from .openai_transport import make_client

    return make_client(_session_of(engine), blocking)


def asgi_app(engine: "AsyncEngine | Engine", *, api_key: str | None = None) -> "Starlette":
    """OpenAI's HTTP API over this engine, to mount in an app or to run under a server."""
    require("starlette", "serve")
    require("prometheus_client", "serve")
    from .asgi import make_app

    return make_app(_session_of(engine), api_key)


def lm_eval_model() -> "type[HeadraceLM]":
    """The model class for lm-eval, which from now on knows it as "headrace"."""
    require("lm_eval", "eval")
    from .evaluation import HeadraceLM

    return HeadraceLM


def prometheus_collector(engine: "AsyncEngine | Engine") -> "Collector":
    """The engine's metrics, to pass to a registry's `register`."""
    require("prometheus_client", "prometheus")
    from .prometheus import EngineCollector

    return EngineCollector(_session_of(engine))
