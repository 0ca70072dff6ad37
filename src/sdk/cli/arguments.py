"""The command line's options. They are made from `EngineConfig` and `SamplingParams`, so they can't drift."""

import argparse
import json
import os
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...config import EngineConfig
from ...params import SamplingParams
from ...validation import described
from ...version import __version__
from ..bench.workloads import MIXES

_JSON_OPTIONS = ("logit_bias", "schema", "tools", "template_kwargs", "adapters")
_LIST_OPTIONS = ("stop", "stop_token_ids", "choices", "allowed_token_ids", "bad_words")


def _json_or_file(text: str) -> Any:
    try:
        return json.loads(Path(text).read_bytes() if os.path.isfile(text) else text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"give JSON, or a file that holds it ({error})") from None


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError("give a whole number from 1 to 1,000,000")
    return int(text)


def _text_or_file(text: str) -> str:
    return Path(text).read_text(encoding="utf-8-sig") if os.path.isfile(text) else text


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("give a whole number up to 65535, or 0 for any free port")
    return int(text)


def _help(meaning: str, usual: str, repeats: bool) -> str:
    meaning, usual = (re.sub(r"\]\(.*?\)|[\[`]", "", markdown).replace("%", "%%") for markdown in (meaning, usual))
    return f"{meaning.rstrip('.')}.{' May be repeated.' if repeats else ''} Default: {usual[0].lower()}{usual[1:]}."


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
            settings |= {"action": "append"}
        elif name == "grammar":
            settings = {"type": _text_or_file, "metavar": "TEXT|FILE"}
        settings["help"] = _help(*described(options)[name], repeats=name in _LIST_OPTIONS)
        if name not in leave_out:
            group.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **settings)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headrace", description="Run a language model on more prompts than fit.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, usage: str, purpose: str) -> argparse.ArgumentParser:
        each = commands.add_parser(
            name, help=purpose, description=purpose, usage=f"headrace {name} {usage} [options]", allow_abbrev=False
        )
        each.set_defaults(command=name)
        each.add_argument("model", metavar="MODEL", help="a hub name or a folder")
        return each

    generate = command("generate", "MODEL PROMPT", "Stream the answer to one prompt.")
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    chat = command("chat", "MODEL", "Talk with a model at the terminal.")
    chat.add_argument("--system", help="a system message to begin with")
    _add_options(chat, SamplingParams, "sampling options", leave_out=("tools", "tool_choice", "parallel_tool_calls"))
    serve = command("serve", "MODEL", "Serve OpenAI's HTTP API.")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=_port, default=8000, help="the port to listen on (default: 8000)")
    serve.add_argument("--api-key", metavar="KEY", help="what clients must send (default: $HEADRACE_API_KEY, or none)")
    planning = command("plan", "MODEL", "Show where the memory would go, without fetching weights.")
    batch = command("batch", "MODEL INPUT -o OUTPUT", "Answer a file of prompts. Run it again to resume.")
    batch.add_argument("input", metavar="INPUT", help="Parquet, JSON Lines, an OpenAI Batch file, CSV or plain lines")
    batch.add_argument("-o", "--output", required=True, help="JSON Lines or Parquet, with a row for each input row")
    batch.add_argument(
        "--format", choices=["jsonl", "csv", "lines", "parquet"], help="if the file's name does not tell"
    )
    batch.add_argument("--encoding", help="of a file that is neither Unicode nor cp1252, such as cp1251")
    batch.add_argument("--column", help="the column that holds the prompt (default: prompt)")
    batch.add_argument("--template", help='the prompt, with columns in braces, such as "Summarize: {text}"')
    batch.add_argument("--system", help="a system message for every row, which implies --chat")
    batch.add_argument("--id-column", help="the column that is copied to each row's id (default: id)")
    batch.add_argument("--embed", action="store_true", help="write each text's vector")
    batch.add_argument("--dimensions", type=_count, help="with --embed, keep this many of a vector's numbers")
    batch.add_argument("--prompt-name", help="with --embed, one of the model's own prompts")
    batch.add_argument(
        "--keep-columns", nargs="?", const=True, default=False, metavar="A,B", help="copy all or some input columns"
    )
    batch.add_argument("--retry-errors", action="store_true", help="run the rows that failed again")
    bench = command("bench", "MODEL", "Measure throughput and latency, against this machine's limit.")
    bench.add_argument("--mix", choices=list(MIXES), default="chat", help="a built-in workload (default: chat)")
    bench.add_argument("--dataset", type=Path, help="a ShareGPT file to use instead")
    bench.add_argument("--requests", type=_count, help="how many to send")
    doctor = command("doctor", "MODEL", "Test this machine with a model, and print what a bug report needs.")
    commands.add_parser("eval", help="Run lm-eval, with its own arguments, where --model headrace is known.")
    for each in (generate, batch):
        each.add_argument(
            "--chat", action="store_true", help="send text as a user's message, through the chat template"
        )
        _add_options(each, SamplingParams, "sampling options")
    _add_options(bench, SamplingParams, "sampling options", leave_out=("max_tokens", "ignore_eos"))
    for each in (generate, planning, bench, doctor):
        each.add_argument("--json", action="store_true", help="print the result as JSON")
    for each in (generate, chat, serve, planning, batch, bench, doctor):
        _add_options(each, EngineConfig, "engine options")
    return parser


def given(arguments: argparse.Namespace, options: type[BaseModel]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in options.model_fields}
