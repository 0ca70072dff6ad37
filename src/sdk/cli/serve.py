"""`headrace serve` runs the ASGI app under uvicorn."""

import argparse
import contextlib
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from typing import Any

from ...config import EngineConfig
from ...errors import InvalidConfig
from ..engine import AsyncEngine
from ..extras import require
from ..integrations import asgi_app
from .arguments import given

_DRAIN_SECONDS = 600  # without a limit, a client that has stopped reading would keep the server up forever
_BACKLOG = 4096
_FOR_EVERY_MODEL = ("device", "threads", "cpu_variant", "max_queued", "when_full", "progress", "trace_content")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InvalidConfig(f"Can't listen on {host}:{port} ({error}). Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # sends each token without delay
    return listener


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536 if hard < 0 else min(hard, 65536)), hard))


def _engines(models: list[str], options: dict[str, Any]) -> dict[str, AsyncEngine]:
    """Most options suit only one model, so the others take just those that describe the machine."""
    engines: dict[str, AsyncEngine] = {}
    for text in models:
        name, named, model = text.partition("=")
        if not named or os.path.exists(text):
            name = model = text
        if name in engines:
            raise InvalidConfig(f"Two models are named {name!r}. Give each its own name, as NAME=MODEL.")
        own = {each: value for each, value in options.items() if not engines or each in _FOR_EVERY_MODEL}
        engines[name] = AsyncEngine(model, **own)
    return engines


@contextlib.contextmanager
def _logging_requests() -> Iterator[None]:
    logger, handler = logging.getLogger("headrace.http"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


async def serve(arguments: argparse.Namespace) -> None:
    require("uvicorn", "serve")
    import uvicorn

    key = os.environ.get("HEADRACE_API_KEY") if arguments.api_key is None else arguments.api_key
    key = key if arguments.api_keys is None else arguments.api_keys
    engines = _engines([arguments.model, *arguments.more_models], given(arguments, EngineConfig))
    hosts = list(arguments.allowed_host)
    if arguments.host and ":" not in arguments.host:  # an IPv6 address is allowed anyway
        hosts.append(arguments.host)
    app = asgi_app(engines, api_key=key, allowed_hosts=hosts, allowed_origins=arguments.allowed_origin)
    _allow_many_connections()
    # The port is bound before the model loads, so that a busy port is reported at once.
    with _listen(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            print(f"Warning: anyone who can reach {host}:{port} can use this model. Set --api-key.", file=sys.stderr)
        async with contextlib.AsyncExitStack() as started:
            for engine in engines.values():
                await started.enter_async_context(engine)
            started.enter_context(_logging_requests())
            print(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr, flush=True)
            server = uvicorn.Server(
                uvicorn.Config(app, log_level="warning", backlog=_BACKLOG, timeout_graceful_shutdown=_DRAIN_SECONDS)
            )
            # uvicorn drains on SIGTERM and then raises it again, which by default would end the process at once.
            # With this handler in place, the engine closes first.
            signal.signal(signal.SIGTERM, server.handle_exit)
            await server.serve([listener])
