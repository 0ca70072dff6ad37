"""This module renders chat templates as transformers does, in Jinja's sandbox."""

import difflib
import json
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import SandboxedEnvironment

from ...errors import InvalidRequest, describe
from .tokenizer import Tokenizer

_CUT_HERE = "zcutherez "
# Clients send these variables to any model, so a template need not read them.
_COMMON_VARIABLES = {"enable_thinking", "thinking", "reasoning_effort", "preserve_thinking", "clear_thinking"}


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


def _environment() -> jinja2.Environment:
    """Templates may mutate lists, as Kimi's does. That is safe because they are given only copies."""
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    return environment


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._compiled: dict[str, jinja2.Template] = {}

    def source(self, with_tools: bool) -> str:
        templates = self._tokenizer.templates | self._tokenizer.additional_templates
        return (with_tools and templates.get("tool_use")) or templates.get("default", "")

    @cached_property
    def _variables(self) -> set[str]:
        try:
            trees = map(_environment().parse, {self.source(False), self.source(True)})
            return _COMMON_VARIABLES.union(*map(jinja2.meta.find_undeclared_variables, trees))
        except jinja2.TemplateError:  # rendering reports it
            return _COMMON_VARIABLES

    def check_variables(self, names: Iterable[str]) -> None:
        """Refuses a name that looks like a misspelling. Any other unread name may be meant for another model."""
        for name in names:
            if name not in self._variables and (
                nearest := difflib.get_close_matches(name.lower(), self._variables, n=1, cutoff=0.75)
            ):
                raise InvalidRequest(
                    f"template_kwargs has {name!r}, which the chat template doesn't read. Did you mean {nearest[0]}?"
                )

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
            messages = [*messages[:-1], {**messages[-1], "content": _with_cut(messages[-1]["content"])}]
        context = {"tools": tools, "documents": None, "add_generation_prompt": not continue_final_message}
        try:
            if source not in self._compiled:
                self._compiled[source] = _environment().from_string(source)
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


def _with_cut(content: Any) -> Any:
    if isinstance(content, str):
        return content + _CUT_HERE
    if "text" not in content[-1]:
        return [*content, {"type": "text", "text": _CUT_HERE}]
    return [*content[:-1], content[-1] | {"text": content[-1]["text"] + _CUT_HERE}]
