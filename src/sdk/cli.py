"""The command line. Its options are made from `EngineConfig` and `SamplingParams`, so they can't drift."""

import argparse
import asyncio
import json
import os
import re
import sys
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .. import __version__
from ..config import EngineConfig
from ..errors import HeadraceError, InvalidConfig, InvalidRequest
from ..params import SamplingParams
from .engine import AsyncEngine, plan
from .progress import on_terminal
from .workloads import MIXES

_JSON_OPTIONS = ("logit_bias", "schema", "tools", "template_kwargs")
_LIST_OPTIONS = ("stop", "stop_token_ids", "choices")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _json_or_file(text: str) -> Any:
    try:
        return json.loads(Path(text).read_bytes() if os.path.isfile(text) else text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"give JSON, or a file that holds it ({error})") from None


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError("give a whole number from 1 to 1,000,000")
    return int(text)


def _add_options(
    parser: argparse.ArgumentParser, options: type[BaseModel], title: str, leave_out: Sequence[str] = ()
) -> None:
    group = parser.add_argument_group(title)
    for name, field in options.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        choices = [
            value for kind in kinds if typing.get_origin(kind) is typing.Literal for value in typing.get_args(kind)
        ]
        settings: dict[str, Any] = {"metavar": "|".join(choices) or "VALUE"}
        if bool in kinds:
            settings = {"action": argparse.BooleanOptionalAction}
        elif name in _JSON_OPTIONS:
            settings = {"type": _json_or_file, "metavar": "JSON|FILE"}
        elif name in _LIST_OPTIONS:
            settings |= {"action": "append", "help": "may be repeated"}
        if name not in leave_out:
            group.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **settings)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headrace", description="Run a language model on more prompts than fit.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, usage: str, purpose: str) -> argparse.ArgumentParser:
        name = run.__name__.lstrip("_")
        each = commands.add_parser(
            name, help=purpose, description=purpose, usage=f"headrace {name} {usage} [options]", allow_abbrev=False
        )
        each.set_defaults(run=run)
        each.add_argument("model", metavar="MODEL", help="a hub name or a folder")
        return each

    generate = command(_generate, "MODEL PROMPT", "Stream the answer to one prompt.")
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    planning = command(_plan, "MODEL", "Show where the memory would go, without fetching weights.")
    batch = command(_batch, "MODEL INPUT -o OUTPUT", "Answer a file of prompts. Run it again to resume.")
    batch.add_argument("input", metavar="INPUT", help="JSON Lines, an OpenAI Batch file, CSV or plain lines")
    batch.add_argument("-o", "--output", required=True, help="JSON Lines, with a row for each input row")
    batch.add_argument("--format", choices=["jsonl", "csv", "lines"], help="if the file's name does not tell")
    batch.add_argument("--column", help="the column that holds the prompt (default: prompt)")
    batch.add_argument(
        "--keep-columns", nargs="?", const=True, default=False, metavar="A,B", help="copy all or some input columns"
    )
    batch.add_argument("--retry-errors", action="store_true", help="run the rows that failed again")
    bench = command(_bench, "MODEL", "Measure throughput and latency, against this machine's limit.")
    bench.add_argument("--mix", choices=list(MIXES), default="chat", help="a built-in workload (default: chat)")
    bench.add_argument("--dataset", type=Path, help="a ShareGPT file to use instead")
    bench.add_argument("--requests", type=_count, help="how many to send")
    for each in (generate, batch):
        each.add_argument(
            "--chat", action="store_true", help="send text as a user's message, through the chat template"
        )
        _add_options(each, SamplingParams, "sampling options")
    _add_options(bench, SamplingParams, "sampling options", leave_out=("max_tokens", "ignore_eos"))
    for each in (generate, planning, bench):
        each.add_argument("--json", action="store_true", help="print the result as JSON")
    for each in (generate, planning, batch, bench):
        _add_options(each, EngineConfig, "engine options")
    return parser


def _given(arguments: argparse.Namespace, options: type[BaseModel]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in options.model_fields}


def _harmless(text: str) -> str:
    """Shows control characters instead of letting a terminal obey them."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


async def _generate(arguments: argparse.Namespace) -> None:
    params = SamplingParams(**_given(arguments, SamplingParams))
    text = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    show = _harmless if sys.stdout.isatty() else str
    async with AsyncEngine(arguments.model, **_given(arguments, EngineConfig)) as engine:
        stream = engine.stream([{"role": "user", "content": text}] if arguments.chat else text, params)
        async for token in stream:
            if not arguments.json:
                calls = "".join(json.dumps(call.to_dict()) for call in token.tool_calls)
                print(show(token.text + calls), end="", flush=True)
        print(json.dumps(stream.completion.to_dict()) if arguments.json and stream.completion else "")


async def _plan(arguments: argparse.Namespace) -> None:
    result = plan(arguments.model, **_given(arguments, EngineConfig))
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else _harmless(str(result)))


async def _batch(arguments: argparse.Namespace) -> None:
    from .batch.job import BatchJob
    from .batch.rows import Source

    source = Source.of(arguments.input, arguments.format, arguments.column, arguments.chat, arguments.keep_columns)
    params, progress = (
        SamplingParams(**_given(arguments, SamplingParams)),
        vars(arguments).get("progress", on_terminal()),
    )
    job = BatchJob(source, arguments.output, params, arguments.retry_errors, progress)
    options = job.engine_options(arguments.model) | _given(arguments, EngineConfig)
    job.read_input()  # a mistake there should not wait for the model to load
    async with AsyncEngine(arguments.model, **options) as engine:
        summary = await job.run(engine)
    print(
        f"{summary.rows:,} rows in {arguments.output}: {summary.errors:,} with errors, "
        f"{summary.resumed:,} from an earlier run. {summary.generated_tokens / summary.seconds:,.0f} tokens/s, "
        f"{engine.stats().preemptions:,} preemptions.",
        file=sys.stderr,
    )


async def _bench(arguments: argparse.Namespace) -> None:
    from .bench import bench, describe_report

    # Random prompts make repetitive output, which would flatter speculation.
    options: dict[str, Any] = {"speculation": "auto" if arguments.dataset else "off"} | _given(arguments, EngineConfig)
    async with AsyncEngine(arguments.model, **options) as engine:
        report = await bench(
            engine, arguments.mix, arguments.requests, arguments.dataset, **_given(arguments, SamplingParams)
        )
    print(json.dumps(report, indent=2) if arguments.json else describe_report(report))


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        asyncio.run(arguments.run(arguments))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush would complain
        sys.exit(141)
    except (HeadraceError, OSError) as error:
        print(_harmless(f"headrace: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidConfig | InvalidRequest) else 1)
