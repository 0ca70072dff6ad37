"""One reply in each family's spelling: it reasons, and calls a tool twice or once."""

import json
import re

from headrace.engine.jobs.replies.formats import FORMATS

PARAMETERS = {
    "type": "object",
    "required": ["text"],
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "maxLength": 3},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "ok": {"type": "boolean"},
        "unit": {"anyOf": [{"enum": ["c", "f"]}, {"type": "null"}]},
        "at": {"$ref": "#/$defs/Place"},
    },
    "$defs": {
        "Place": {
            "type": "object",
            "required": ["tags"],
            "properties": {"tags": {"type": "array", "maxItems": 2, "items": {"enum": ["a", 1]}}},
        }
    },
}
NOTE = {"type": "function", "function": {"name": "note", "description": "Keeps a note.", "parameters": PARAMETERS}}
NOW = {"type": "function", "function": {"name": "now"}}
# Not in the schema's order, with a string that looks like a number, and one that spells what would end a call.
TEXT = ' say "}" or </tool_call>,\n\tcafé \\ <think>'
ARGUMENTS = {"days": 3, "text": TEXT, "code": "007", "ok": True, "unit": None, "at": {"tags": ["a", 1]}}
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_BARE = {"days": "3", "text": TEXT, "code": "007", "ok": "True", "unit": "null", "at": '{"tags": ["a", 1]}'}
_XML = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in _BARE.items())
_GLM = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in _BARE.items())
_Q = '<|"|>'
_GEMMA = f"days:3,text:{_Q}{TEXT}{_Q},code:{_Q}007{_Q},ok:true,unit:None,at:{{tags:[{_Q}a{_Q},1]}}"
_PYTHON = ", ".join(f"{key}={value!r}" for key, value in ARGUMENTS.items())
_OBJECTS = [f'{{"name": "note", "arguments": {_JSON}}}', '{"name": "now", "arguments": {}}']
_THINK, _MISTRAL = "<think>\nHm.\n</think>\n\n", "[THINK]Hm.[/THINK]"
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_KIMI = "<|tool_call_begin|>functions.{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
_MINIMAX = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in _BARE.items())
_DSML = "".join(
    f'<｜DSML｜parameter name="{key}" string="true">{value}</｜DSML｜parameter>\n'
    if isinstance(value, str)
    else f'<｜DSML｜parameter name="{key}" string="false">{json.dumps(value)}</｜DSML｜parameter>\n'
    for key, value in ARGUMENTS.items()
)
_INVOKES = '<{0}{1}>\n<{0}invoke name="note">\n{2}</{0}invoke>\n<{0}invoke name="now">\n</{0}invoke>\n</{0}{1}>'

REPLIES = {
    "hermes": _THINK + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _OBJECTS),
    "qwen_xml": _THINK + f"<tool_call>\n<function=note>\n{_XML}</function>\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    "glm": f"<think>Hm.</think><tool_call>note{_GLM}</tool_call><tool_call>now</tool_call>",
    "gemma4": f"<|channel>thought\nHm.\n<channel|><|tool_call>call:note{{{_GEMMA}}}<tool_call|>"
    "<|tool_call>call:now{}<tool_call|>",
    "gpt_oss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{_JSON}",
    "mistral": f"{_MISTRAL}[TOOL_CALLS]note[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    "mistral_call_id": f"{_MISTRAL}[TOOL_CALLS]note[CALL_ID]abcdefghi[ARGS]{_JSON}"
    "[TOOL_CALLS]now[CALL_ID]a12345678[ARGS]{}",
    "mistral_array": f"{_MISTRAL}[TOOL_CALLS] [{', '.join(_OBJECTS)}]",
    "llama3": f'{_THINK}{{"name": "note", "parameters": {_JSON}}}',
    "deepseek": f"{_THINK}<｜tool▁calls▁begin｜>{_BEGIN}note{_SEP}{_JSON}{_END}"
    f"{_BEGIN}now{_SEP}{{}}{_END}<｜tool▁calls▁end｜>",
    "deepseek_r1": f"{_THINK}<｜tool▁calls▁begin｜>{_BEGIN}function{_SEP}note\n```json\n{_JSON}\n```{_END}\n"
    f"{_BEGIN}function{_SEP}now\n```json\n{{}}\n```{_END}<｜tool▁calls▁end｜>",
    "deepseek_v32": _THINK + _INVOKES.format("｜DSML｜", "function_calls", _DSML),
    "deepseek_v4": _THINK + _INVOKES.format("｜DSML｜", "tool_calls", _DSML),
    "minimax": _THINK + _INVOKES.format("", "minimax:tool_call", _MINIMAX),
    "kimi": f"{_THINK}<|tool_calls_section_begin|>{_KIMI.format('note:0', _JSON)}{_KIMI.format('now:1', '{}')}"
    "<|tool_calls_section_end|>",
    "phi4_mini": f"{_THINK}<|tool_call|>[{', '.join(_OBJECTS)}]<|/tool_call|>",
    "lfm": f"{_THINK}<|tool_call_start|>[note({_PYTHON}), now()]<|tool_call_end|>",
}
_MARKER = r"｜DSML｜|</?minimax:\w+>|<[|｜](?!DSML)[^<>]+>|<\w+\|>|\[/?[A-Z_]+\]|</?arg_\w+>"
MARKERS = {*re.findall(_MARKER, "".join(REPLIES.values())), "<|return|>"}  # which are tokens in the real tokenizers


def left_open(name):
    """The family's reply, without the marker that closes its reasoning."""
    format = FORMATS[name]
    reply = REPLIES[name].replace(format.reasonings[0].closing + format.next_message, "", 1)
    return reply.replace('{"name"', '<|python_tag|>{"name"', 1) if name == "llama3" else reply


def calls_in(name):
    return [("note", ARGUMENTS)] if name in ("gpt_oss", "llama3") else [("note", ARGUMENTS), ("now", {})]
