"""`headrace chat`: a conversation at the terminal."""

import argparse
import contextlib
import sys
from typing import Any

from ...config import EngineConfig
from ...content import with_images
from ...errors import InvalidRequest
from ...params import SamplingParams
from ..blocking import Engine
from .arguments import given
from .terminal import escape_controls


def chat(arguments: argparse.Namespace) -> None:
    params = SamplingParams(**{"truncate": True, **given(arguments, SamplingParams)})
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    messages: list[dict[str, Any]] = list(opening)
    interactive = sys.stdin.isatty()
    with Engine(arguments.model, **given(arguments, EngineConfig)) as engine:
        # A model that can't chat, a wrong option or a bad image is refused before the user has typed anything.
        greeting = {"role": "user", "content": with_images(arguments.image, "Hi")}
        engine.generate([*opening, greeting], params, max_tokens=0, min_tokens=0)
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (it gives `input` its editing keys)
            print("Ctrl-C stops a reply. /clear starts again, and /exit or Ctrl-D leaves.", file=sys.stderr)
        with contextlib.suppress(EOFError):
            while (text := input("> " if interactive else "").strip()) != "/exit":
                if text == "/clear":
                    messages = list(opening)
                elif text:
                    content = with_images(arguments.image if messages == opening else [], text)
                    messages += _exchange(engine, messages, {"role": "user", "content": content}, params)


def _exchange(
    engine: Engine, before: list[dict[str, Any]], question: dict[str, Any], params: SamplingParams
) -> list[dict[str, Any]]:
    """Streams a reply and returns the new messages. Reasoning goes to stderr, so that a pipe gets only answers."""
    show = escape_controls if sys.stdout.isatty() else str
    pieces = []
    try:
        with engine.stream([*before, question], params) as stream:
            for token in stream:
                pieces.append(token.text)
                print(escape_controls(token.reasoning), end="", file=sys.stderr, flush=True)
                print(show(token.text), end="", flush=True)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
    except InvalidRequest as error:
        print(escape_controls(f"headrace: {error}"), file=sys.stderr)
        return []
    print(flush=True)
    return [question, {"role": "assistant", "content": "".join(pieces)}]
