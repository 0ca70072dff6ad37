"""The command line's parser. Engine and sampling flags are generated from `EngineConfig` and `SamplingParams`."""

import argparse
import json
import os
import re
import typing
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...config import EngineConfig
from ...keywords import InputFormat
from ...params import SamplingParams
from ...validation import Declaration, declarations, is_free_form, nearest_name
from ...version import __version__
from ..bench.workloads import MIXES


class _CommandParser(argparse.ArgumentParser):
    def parse_known_args(self, *arguments: Any, **keywords: Any) -> Any:
        parsed, unknown = super().parse_known_args(*arguments, **keywords)
        known = {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", self.format_help())} if unknown else ()
        for flag in (word.partition("=")[0] for word in unknown if word.startswith("--")):
            name = flag[2:].replace("-", "_")
            nearest = EngineConfig.own_name_for(name) or SamplingParams.own_name_for(name) or nearest_name(name, known)
            if nearest and nearest in known:
                self.error(f"unknown option {flag}: did you mean --{nearest.replace('_', '-')}?")
        return parsed, unknown


def _json_or_file(text: str) -> Any:
    is_file = os.path.isfile(text)
    try:
        return json.loads(Path(text).read_bytes() if is_file else text)
    except (ValueError, RecursionError) as error:
        problem = "the file is not JSON" if is_file else "there is no such file, and the text is not JSON"
        raise argparse.ArgumentTypeError(f"give JSON, or a file that holds it: {problem} ({error})") from None


def _keys(text: str) -> Any:
    if not isinstance(keys := _json_or_file(text), dict):
        raise argparse.ArgumentTypeError('give a JSON object such as {"tenant": "key"}')
    return keys


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 10**6:
        raise argparse.ArgumentTypeError("give a whole number from 1 to 1,000,000")
    return int(text)


def _shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError("give the shard's number from 0, and the count, as in 0/8 to 7/8")
    return int(match[1]), int(match[2])


def _text_or_file(text: str) -> str:
    return Path(text).read_text(encoding="utf-8-sig") if os.path.isfile(text) else text


def _image_file(text: str) -> Path:
    if not os.path.isfile(text):
        raise argparse.ArgumentTypeError(f"there is no file {text!r}")
    return Path(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError("give a whole number up to 65535, or 0 for any free port")
    return int(text)


def _help(declared: Declaration, repeats: bool) -> str:
    def plain(markdown: str) -> str:
        return re.sub(r"\]\(.*?\)|[\[`]", "", markdown).replace("%", "%%")

    meaning, default = plain(declared.meaning).rstrip("."), plain(declared.shown_default)
    return f"{meaning}.{' May be repeated.' if repeats else ''} Default: {default[0].lower()}{default[1:]}."


def _flag_settings(annotation: Any, from_file: bool) -> dict[str, Any]:
    """Returns the `add_argument` keywords for an option of this type. pydantic converts the values afterwards."""
    types = (annotation, *typing.get_args(annotation))
    origins = [typing.get_origin(each) for each in types]
    if from_file:
        return {"type": _text_or_file, "metavar": "TEXT|FILE"}
    if bool in types:
        return {"action": argparse.BooleanOptionalAction}
    if str not in types and (dict in origins or is_free_form(annotation)):
        return {"type": _json_or_file, "metavar": "JSON|FILE"}
    if tuple in origins:
        return {"action": "append", "metavar": "VALUE"}
    choices = [value for each in types if typing.get_origin(each) is typing.Literal for value in typing.get_args(each)]
    return {"metavar": "|".join(choices) or "VALUE"}


def _add_options(parser: argparse.ArgumentParser, options: type[BaseModel], title: str) -> None:
    group = parser.add_argument_group(title)
    for name, declared in declarations(options).items():
        if parser.get_default("command") not in declared.not_in_commands and not declared.effects.is_python_only:
            settings = _flag_settings(options.model_fields[name].annotation, declared.from_file)
            settings["help"] = _help(declared, repeats=settings.get("action") == "append")
            group.add_argument("--" + name.replace("_", "-"), default=argparse.SUPPRESS, **settings)


def _add_batch_options(batch: argparse.ArgumentParser) -> None:
    batch.add_argument("inputs", nargs="+", metavar="INPUT", help="a file of rows, a folder of them, or a glob")
    batch.add_argument("-o", "--output", help="JSON Lines, CSV or Parquet, with a row for each input row")
    add = batch.add_argument_group("reading the input").add_argument
    add("--format", choices=typing.get_args(InputFormat), help="the input's format (default: guessed)")
    add("--encoding", help="the input's encoding, if it is neither Unicode nor cp1252, such as cp1251")
    add("--sheet", help="the sheet of a workbook (default: the one that has the prompt's column)")
    add("--column", help="the column with each prompt's text, messages or token ids (default: prompt)")
    add("--template", help='the prompt, with columns in braces, such as "{user.name} says {text:-nothing}"')
    add("--system", help="a system message for every row, which implies --chat")
    add("--image-column", help="the column with each row's image or its path, which implies --chat")
    add("--image-folder", help="the folder that the images' paths are under (default: the input's)")
    add("--id-column", help="the column that is copied to each row's id (default: id)")
    add = batch.add_argument_group("what to write").add_argument
    add("--n", type=_count, help="write this many samples for each row")
    add("--labels", nargs="+", metavar="LABEL", help="write each label's probability instead of generating")
    add("--score-column", help="write the log-probability of this column after the prompt instead of generating")
    add("--embed", action="store_true", help="write each text's embedding instead of generating")
    add("--dimensions", type=_count, help="with --embed, keep only this many leading dimensions")
    add("--prompt-name", help="with --embed, the name of one of the model's own prompts")
    add("--token-ids", action="store_true", help="write the token ids of the prompt and the reply too")
    add("--keep-columns", nargs="?", const=True, default=False, metavar="A,B", help="copy all or some input columns")
    add("--date", help="the date that chat templates see, such as 2026-01-31 (default: the day that the job begins)")
    add = batch.add_argument_group("which rows to run").add_argument
    add("--shard", type=_shard, metavar="I/COUNT", help="run one of COUNT parts, numbered from 0, for merge to join")
    add("--dry-run", action="store_true", help="show the first prompts and count the tokens, without loading weights")
    add("--limit", type=int, metavar="N", help="run only the input's first N rows. A later run goes on from them.")
    add("--max-errors", type=int, metavar="N", help="stop once more than N rows have failed")
    add("--retry-errors", action="store_true", help="run the rows that failed again")
    add("--retry-cut-off", action="store_true", help="run the rows that were cut off again, with a larger --max-tokens")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headrace", description="Run a language model on more prompts than fit.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=_CommandParser)

    def command(name: str, usage: str, purpose: str) -> argparse.ArgumentParser:
        each = commands.add_parser(
            name, help=purpose, description=purpose, usage=f"headrace {name} {usage} [options]", allow_abbrev=False
        )
        each.set_defaults(command=name)
        each.add_argument("model", metavar="MODEL", help="a hub name, a folder or a GGUF file")
        return each

    generate = command("generate", "MODEL PROMPT", "Stream the answer to one prompt.")
    generate.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    chat = command("chat", "MODEL", "Talk with a model at the terminal.")
    generate.add_argument("--system", help="a system message, which implies --chat")
    chat.add_argument("--system", help="a system message to start the conversation")
    pull = command("pull", "MODEL", "Download what a start needs, for use offline.")
    serve = command("serve", "[NAME=]MODEL...", "Serve OpenAI's and Anthropic's HTTP APIs.")
    serve.add_argument(
        "more_models", nargs="*", metavar="MODEL", help="more models to serve. Engine options are for the first."
    )
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=_port, default=8000, help="the port to listen on (default: 8000)")
    keys = serve.add_mutually_exclusive_group()
    keys.add_argument(
        "--api-key", metavar="KEY", help="the key that clients must send (default: $HEADRACE_API_KEY, or none)"
    )
    keys.add_argument("--api-keys", type=_keys, metavar="JSON|FILE", help="an object with each tenant's name and key")
    for flag, metavar, meaning in (
        ("--allowed-host", "NAME", "a host name to answer to without a key, beside this machine's own"),
        ("--allowed-origin", "URL", "an origin whose web pages may call the server, such as http://localhost:3000"),
    ):
        serve.add_argument(flag, action="append", default=[], metavar=metavar, help=f"{meaning} (may be repeated)")
    planning = command("plan", "MODEL", "Show the memory plan, without downloading weights.")
    batch = command("batch", "MODEL INPUT... -o OUTPUT", "Answer a table of prompts. Run it again to resume.")
    _add_batch_options(batch)
    purpose = "Join the outputs of a batch job's shards."
    merging = commands.add_parser(
        "merge", help=purpose, description=purpose, usage="headrace merge SHARD... -o OUTPUT", allow_abbrev=False
    )
    merging.set_defaults(command="merge")
    merging.add_argument("shards", nargs="+", metavar="SHARD", help="the output of each shard, in any order")
    merging.add_argument("-o", "--output", required=True, help="a new file, with the rows in input order")
    bench = command("bench", "MODEL", "Measure throughput and latency, against this machine's roofline.")
    bench.add_argument("--mix", choices=list(MIXES), default="chat", help="a built-in workload (default: chat)")
    bench.add_argument("--dataset", type=Path, help="a ShareGPT file to use instead")
    bench.add_argument("--requests", type=_count, help="how many requests to send")
    doctor = command("doctor", "MODEL", "Test this machine with a model, and print what a bug report needs.")
    commands.add_parser("eval", help="Run lm-eval with its own arguments, and with --model headrace registered.")
    for each, meaning in ((generate, "the prompt, which implies --chat"), (chat, "the first question")):
        each.add_argument(
            "--image", action="append", default=[], type=_image_file, metavar="FILE",
            help=f"an image to show with {meaning} (may be repeated)",
        )  # fmt: skip
    for each in (generate, batch):
        each.add_argument(
            "--chat", action="store_true", help="send text as a user's message, through the chat template"
        )
    for each in (generate, chat, batch, bench):
        _add_options(each, SamplingParams, "sampling options")
    for each in (generate, planning, bench, doctor):
        each.add_argument("--json", action="store_true", help="print the result as JSON")
    for each in (generate, chat, pull, serve, planning, batch, bench, doctor):
        _add_options(each, EngineConfig, "engine options")
    return parser


def given(arguments: argparse.Namespace, options: type[BaseModel]) -> dict[str, Any]:
    """Returns the fields of `options` that were set on the command line."""
    return {name: value for name, value in vars(arguments).items() if name in options.model_fields}
