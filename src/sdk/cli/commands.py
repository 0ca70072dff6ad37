"""What each command does, and how its errors reach the terminal."""

import argparse
import asyncio
import json
import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...config import EngineConfig
from ...content import with_images
from ...engine.prompts.intake import MAX_CHARACTERS, check_length
from ...errors import HeadraceError, InvalidConfig, InvalidRequest
from ...keywords import BatchOptions
from ...params import SamplingParams
from ...progress import on_terminal
from ...results import BatchSummary
from ..batch import merge
from ..engine import AsyncEngine, plan
from ..integrations import lm_eval_model
from .arguments import given, make_parser
from .chat import chat
from .doctor import doctor
from .serve import serve
from .terminal import escape_controls


async def _generate(arguments: argparse.Namespace) -> None:
    params = SamplingParams(**given(arguments, SamplingParams))
    text = sys.stdin.read(MAX_CHARACTERS + 1) if arguments.prompt == "-" else arguments.prompt
    check_length(len(text))
    show = escape_controls if sys.stdout.isatty() else str
    async with AsyncEngine(arguments.model, **given(arguments, EngineConfig)) as engine:
        messages = [{"role": "user", "content": with_images(arguments.image, text)}]
        if arguments.system is not None:
            messages.insert(0, {"role": "system", "content": arguments.system})
        stream = engine.stream(messages if arguments.chat or arguments.image or len(messages) > 1 else text, params)
        async for token in stream:
            if not arguments.json:
                calls = "".join(json.dumps(call.to_dict()) for call in token.tool_calls)
                print(show(token.text + calls), end="", flush=True)
        print(json.dumps(stream.completion.to_dict()) if arguments.json and stream.completion else "")


async def _plan(arguments: argparse.Namespace) -> None:
    result = plan(arguments.model, **given(arguments, EngineConfig))
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else escape_controls(str(result)))


async def _pull(arguments: argparse.Namespace) -> None:
    from ...engine.runtime.loading import pull

    pull(arguments.model, EngineConfig(**given(arguments, EngineConfig)))
    print(escape_controls(f"{arguments.model} is ready to start offline."), file=sys.stderr)


async def _batch(arguments: argparse.Namespace) -> None:
    from ..batch.run import BatchRun

    own = {name: value for name, value in vars(arguments).items() if name in BatchOptions.__annotations__}
    if arguments.dry_run:
        from ..batch.dry_run import dry_run
        from ..batch.outputs import check_name

        if arguments.output:
            check_name(Path(arguments.output))
        config = EngineConfig(**given(arguments, EngineConfig))
        for line in await dry_run(arguments.model, config, arguments.inputs, own):
            print(escape_controls(line), flush=True)
        return
    if not arguments.output:
        raise InvalidConfig("Name the output with -o, or add --dry-run.")
    job = BatchRun(arguments.inputs, arguments.output, None, {"progress": on_terminal(), **own})
    options = job.engine_options(arguments.model) | given(arguments, EngineConfig)
    job.read_input()  # so that bad input is reported before the model loads
    async with AsyncEngine(arguments.model, **options) as engine:
        summary = await job.run(engine.session)
    _report(
        summary,
        arguments.output,
        f", {summary.resumed:,} from an earlier run. {summary.generated_tokens / summary.seconds:,.0f} tokens/s, "
        f"{engine.stats().preemptions:,} preemptions",
    )


def _report(summary: BatchSummary, output: str, detail: str = "") -> None:
    for line in (f"{summary.rows:,} rows in {output}: {summary.errors:,} with errors{detail}.", *summary.advice):
        print(escape_controls(line), file=sys.stderr)


async def _bench(arguments: argparse.Namespace) -> None:
    from ..bench.timing import bench, describe_report

    # Random prompts make repetitive output, which would flatter speculation.
    options: dict[str, Any] = {"speculation": "auto" if arguments.dataset else "off"} | given(arguments, EngineConfig)
    async with AsyncEngine(arguments.model, **options) as engine:
        report = await bench(
            engine, arguments.mix, arguments.requests, arguments.dataset, **given(arguments, SamplingParams)
        )
    print(json.dumps(report, indent=2) if arguments.json else describe_report(report))


def _evaluate(words: list[str]) -> None:
    lm_eval_model()
    sys.argv = ["headrace eval", *words]
    runpy.run_module("lm_eval", run_name="__main__")


_COMMANDS = {"generate": _generate, "plan": _plan, "pull": _pull, "batch": _batch, "bench": _bench, "serve": serve}


def main(argv: Sequence[str] | None = None) -> None:
    words = sys.argv[1:] if argv is None else list(argv)
    try:
        if words[:1] == ["eval"]:  # lm-eval parses the remaining arguments
            return _evaluate(words[1:])
        arguments = make_parser().parse_args(words)
        if arguments.command == "chat":  # chat blocks on the keyboard, and handles Ctrl-C itself
            return chat(arguments)
        if arguments.command == "doctor":  # doctor sets the exit status itself
            return doctor(arguments)
        if arguments.command == "merge":  # merge has no event loop, so Ctrl-C stops it at once
            return _report(merge(arguments.shards, arguments.output), arguments.output)
        asyncio.run(_COMMANDS[arguments.command](arguments))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # so that the flush at exit can't fail too
        sys.exit(141)
    except (HeadraceError, OSError, ImportError) as error:
        print(escape_controls(f"headrace: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidConfig | InvalidRequest) else 1)
