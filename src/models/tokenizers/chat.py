"""This module renders chat templates as transformers does, in Jinja's sandbox."""

import json
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import SandboxedEnvironment

from ...errors import InvalidRequest, describe
from .tokenizer import Tokenizer

_CUT_HERE = "zcutherez "


class _GenerationBlock(Extension):
    """Templates mark assistant text for training with {% generation %}. This extension ignores the tag."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(source: str) -> jinja2.Template:
    """Compiles a template that may mutate lists, as Kimi's does. That is safe because it is given only copies."""
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, globals={"raise_exception": _refuse})


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiled: dict[str, jinja2.Template] = {}

    def source(self, with_tools: bool) -> str:
        templates = self._tokenizer.templates | self._tokenizer.additional_templates
        return (with_tools and templates.get("tool_use")) or templates.get("default", "")

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None,
        continue_final_message: bool,
        now: datetime,
        variables: dict[str, Any],
    ) -> str:
        source = self.source(bool(tools))
        if not source:
            raise InvalidRequest(
                "This model has no chat template, so it can't take messages. Pass a string as the prompt, or give "
                "the engine chat_template= (Jinja text, or a file)."
            )
        if continue_final_message:
            messages = [*messages[:-1], {**messages[-1], "content": messages[-1]["content"] + _CUT_HERE}]
        context = {"tools": tools, "documents": None, "add_generation_prompt": not continue_final_message}
        try:
            if source not in self._compiled:
                self._compiled[source] = compile_template(source)
            text = self._compiled[source].render(
                {**self._tokenizer.named, **context, "strftime_now": now.strftime, **variables, "messages": messages}
            )
        except Exception as error:
            raise InvalidRequest(f"The chat template refused these messages ({describe(error)}).") from error
        if not continue_final_message:
            return text
        kept, marker, rest = text.rpartition(_CUT_HERE.strip())
        if not marker:
            raise InvalidRequest("continue_final_message is set, but the chat template leaves the last message out.")
        return kept if rest.startswith(" ") else kept.rstrip()  # a missing space means that the template trims content
