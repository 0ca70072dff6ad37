"""Adapters to other libraries. Each is an optional extra, imported when first used."""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from openai import AsyncOpenAI
    from prometheus_client.registry import Collector

    from ..blocking import Engine
    from ..engine import AsyncEngine


def _require(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise ImportError(f"This needs {module}. Install headrace with its [{extra}] extra.")


def openai_client(engine: "AsyncEngine") -> "AsyncOpenAI":
    """A real OpenAI client whose requests go to this engine, in process and without a socket."""
    _require("openai", "openai")
    from .openai_transport import make_client

    return make_client(engine)


def prometheus_collector(engine: "AsyncEngine | Engine") -> "Collector":
    """The engine's metrics, to pass to a registry's `register`."""
    _require("prometheus_client", "prometheus")
    from .prometheus import EngineCollector

    return EngineCollector(engine)
