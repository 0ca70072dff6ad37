"""This module lists each model family's reply format, and recognizes the family from a chat template."""

from dataclasses import dataclass
from typing import NamedTuple

from .calls import CallSyntax
from .json_calls import BARE, Harmony, Mistral, Objects, Section
from .literal_calls import Gemma, Python
from .tagged_calls import FlaggedTags, Invocations, Tags


class Reasoning(NamedTuple):
    opening: str
    closing: str


_THINK = Reasoning("<think>", "</think>")


@dataclass(frozen=True)
class ReplyFormat:
    """The first entries of `calls` and `reasonings` are the family's own. The others are only parsed, never written."""

    calls: tuple[CallSyntax, ...]
    reasonings: tuple[Reasoning, ...] = (_THINK,)
    ends: tuple[str, ...] = ()  # tokens that end a turn, which a checkpoint's generation config may omit
    # These three serve replies that are a series of messages (gpt-oss): the text that starts each later message, the
    # header of the content, and all the markers that are dropped as mere framing.
    next_message: str = ""
    content_header: str = ""
    framing: tuple[str, ...] = ()

    def markers(self, with_calls: bool) -> str:
        """Returns one string that contains every special token that the parser must see."""
        texts = [*(marker for reasoning in self.reasonings for marker in reasoning), *self.framing]
        if with_calls:
            for syntax in self.calls:
                texts += [*syntax.openings, *syntax.markers]
        return "\0".join(texts)

    def is_only_answer(self, reply: str) -> bool:
        """Returns whether the text of a reply has neither reasoning nor a message's header."""
        headers = [opening for syntax in self.calls if syntax.only_at_start for opening in syntax.openings]
        if reply.lstrip().startswith((*(each.opening for each in self.reasonings), *self.framing, *headers)):
            return False
        return not any(each.closing + self.next_message in reply for each in self.reasonings)


def _mistral(spelling: str) -> ReplyFormat:
    return ReplyFormat((Mistral(spelling), _HERMES, _LLAMA), (Reasoning("[THINK]", "[/THINK]"), _THINK))


def _deepseek(begin: str, middle: str, end: str) -> ReplyFormat:
    call = ("<｜tool▁call▁begin｜>" + begin, middle, end + "<｜tool▁call▁end｜>")
    return ReplyFormat((Section(("<｜tool▁calls▁begin｜>",), *call, "<｜tool▁calls▁end｜>"), _HERMES))


def _invocations(kind: type[Tags], namespace: str, block: str, key_end: str) -> ReplyFormat:
    name = (f'<{namespace}invoke name="', '">\n')
    argument = (f'<{namespace}parameter name="', key_end, f"</{namespace}parameter>\n")
    call = kind((), *name, *argument, f"</{namespace}invoke>")
    return ReplyFormat((Invocations((f"<{namespace}{block}>",), call, f"</{namespace}{block}>"),))


_HERMES = Objects(("<tool_call>",), "</tool_call>")
_LLAMA = Objects((BARE, "<|python_tag|>"), key="parameters")
_XML = Tags(
    ("<tool_call>",), "\n<function=", ">\n", "<parameter=", ">\n", "\n</parameter>\n", "</function>\n</tool_call>"
)
_GLM = Tags(("<tool_call>",), "", "", "<arg_key>", "</arg_key><arg_value>", "</arg_value>", "</tool_call>")
_KIMI = Section(
    ("<|tool_calls_section_begin|>",),
    "<|tool_call_begin|>functions.",
    "<|tool_call_argument_begin|>",
    "<|tool_call_end|>",
    "<|tool_calls_section_end|>",
    numbered=True,
)
_FINAL = "<|channel|>final<|message|>"

FORMATS = {
    "hermes": ReplyFormat((_HERMES, Mistral("array"), _LLAMA)),
    "qwen_xml": ReplyFormat((_XML,)),
    "glm": ReplyFormat((_GLM,), ends=("<|observation|>", "<|user|>")),
    "gemma4": ReplyFormat((Gemma(),), (Reasoning("<|channel>thought", "<channel|>"),), ("<turn|>", "<|tool_response>")),
    "gpt_oss": ReplyFormat(
        (Harmony(),),
        (Reasoning("<|channel|>analysis<|message|>", "<|end|>"),),
        ends=("<|call|>", "<|return|>"),
        next_message="<|start|>assistant",
        content_header=_FINAL,
        framing=(
            "<|start|>assistant",
            "<|end|>",
            _FINAL,
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
    ),
    "mistral": _mistral("name"),
    "mistral_call_id": _mistral("id"),
    "mistral_array": _mistral("array"),
    "llama3": ReplyFormat((_LLAMA, _HERMES, Mistral("array")), ends=("<|eom_id|>", "<|eot_id|>")),
    "deepseek": _deepseek("", "<｜tool▁sep｜>", ""),
    "deepseek_r1": _deepseek("function<｜tool▁sep｜>", "\n```json\n", "\n```"),
    "deepseek_v32": _invocations(FlaggedTags, "｜DSML｜", "function_calls", '" string="'),
    "deepseek_v4": _invocations(FlaggedTags, "｜DSML｜", "tool_calls", '" string="'),
    "minimax": _invocations(Tags, "", "minimax:tool_call", '">'),
    "kimi": ReplyFormat((_KIMI,)),
    "phi4_mini": ReplyFormat((Objects(("<|tool_call|>",), "<|/tool_call|>", listed=True), _HERMES), ends=("<|end|>",)),
    "lfm": ReplyFormat((Python(),)),
}
# A string argument of a tool call may quote the markers of any family.
EVERY_MARKER = "\0".join(format.markers(with_calls=True) for format in FORMATS.values())
# A chat template has the first format here whose strings all occur in it.
_SIGNS = [
    ("gpt_oss", "<|channel|>", "<|message|>"),
    ("gemma4", "<|tool_call>"),
    ("glm", "<arg_key>"),
    ("qwen_xml", "<function=", "<parameter="),
    ("minimax", "<minimax:tool_call>"),
    ("deepseek_v32", "｜DSML｜", "function_calls>"),
    ("deepseek_v4", "｜DSML｜"),
    ("kimi", "<|tool_calls_section_begin|>"),
    ("deepseek_r1", "<｜tool▁calls▁begin｜>", "```json"),
    ("deepseek", "<｜tool▁calls▁begin｜>"),
    ("mistral_call_id", "[TOOL_CALLS]", "[CALL_ID]"),
    ("mistral", "[TOOL_CALLS]", "[ARGS]"),
    ("mistral_array", "[TOOL_CALLS]"),
    ("mistral", "[THINK]"),
    ("hermes", "<tool_call>"),
    ("lfm", "<|tool_call_start|>"),
    ("lfm", "<|im_start|>", "List of tools: "),
    ("phi4_mini", "<|/tool|>"),
    ("llama3", "<|start_header_id|>", "ipython"),
]


def format_of(template: str) -> str:
    """Names a chat template's reply format. The default is Hermes, which `ChatWriter` then explains in the prompt."""
    return next((name for name, *signs in _SIGNS if all(sign in template for sign in signs)), "hermes")
