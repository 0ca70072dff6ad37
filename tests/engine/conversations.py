"""Generates conversations with a marker in every text, and checks what a chat template makes of them.

Usage: python -m tests.engine.conversations [FOLDER_OF_JINJA_FILES [CONVERSATIONS]]
"""

import collections
import itertools
import json
import random
import re
import sys
import tempfile
from datetime import datetime
from pathlib import Path

import transformers

from headrace import InvalidRequest, SamplingParams
from headrace.engine.prompts.chats import ChatWriter
from headrace.engine.prompts.tools import read_tools
from headrace.models.files import ModelFiles
from headrace.models.tokenizers.tokenizer import Tokenizer
from tests.checkpoints import save_tokenizer
from tests.engine.templates import TEMPLATES

MARKER = re.compile(r"zz[a-z]+\d+z")
NAME = re.compile(r"fn\d+n")
MENTIONS = [
    "{} the </think> tag {}", "{} `</think>` {}", '{} "</think>"{}', "{} <think> {}", "{}<think>\n</think>\n{}",
    "{}\n```\n</think>\n```\n{}", "{} <|channel>thought {} <channel|>", "<think>Hm.</think>{}\n</think>\n{}",
]  # fmt: skip
QUIRKS = [
    "second system", "late system", "developer", "user twice", "assistant twice", "assistant first", "no user",
    "parallel calls", "shuffled results", "calls in separate messages", "foreign ids", "reused ids", "no ids",
    "text with a call", "cut-off call", "listed arguments", "empty result", "empty reply", "unanswered call",
    "stray result", "user after a result", "message before a result", "parts", "reasoning", "tools not offered",
    "$ref", "optional", "list of objects", "recursive schema", "keyword as a field", "integer enum",
    "late result", "reply before a result", "final reply", "final call", "mentioned marker", "inline reasoning",
    "arguments under another key",
]  # fmt: skip


class Conversation:
    """A plain agent's conversation, but for its quirks."""

    def __init__(self, seed, quirks):
        self._random, self._numbers = random.Random(seed), itertools.count(1)
        self.quirks, self.messages = quirks, []
        self.results = []  # for each call that has one, the call and the result's text
        self.is_in_order = True
        self._late = []  # results that are still to come
        self._instructions()
        for turn in range(turns := self._random.randint(1, 3)):
            self._turn(turn == 0, turn == turns - 1)
        self.messages += self._late
        if self._has("final reply"):
            self._say("assistant")
        if self._has("final call"):
            self._say(
                "assistant", tool_calls=[self._call(0)], **({} if self._has("text with a call") else {"content": ""})
            )
        self.tools = [] if "tools not offered" in quirks else [self._tool()]

    def _has(self, quirk):
        return quirk in self.quirks and self._random.random() < 0.7

    def _marker(self, kind):
        return f"zz{kind}{next(self._numbers)}z"

    def _say(self, role, **fields):
        role = "developer" if role == "system" and self._has("developer") else role
        content = self._marker(role)
        if role == "assistant" and self._has("mentioned marker"):
            content = self._random.choice(MENTIONS).format(content, self._marker(role))
        elif role == "assistant" and self._has("inline reasoning"):
            content = f"<think>\nThe template may drop this.\n</think>\n\n{content}"
        elif self._has("parts"):
            content = [{"type": "text", "text": text} for text in (content, self._marker(role))]
        if role == "assistant" and self._has("reasoning"):
            fields["reasoning_content"] = "The template may drop this."
        self.messages.append({"role": role, "content": content, **fields})

    def _instructions(self):
        if self._random.random() < 0.6 or "no user" in self.quirks:
            self._say("system")
            while self._has("second system"):
                self._say("system")

    def _turn(self, is_first, is_last):
        if not ("no user" in self.quirks or (is_first and self._has("assistant first"))):
            self._say("user")
            if self._has("user twice"):
                self._say("user")
        elif not self.messages:
            self._say("assistant")
        if self._has("late system") and self._random.random() < 0.5:
            self._say("system")
        rounds = self._random.randint(0, 2)
        for _ in range(rounds):
            if self._has("assistant twice"):
                self._say("assistant")
            self._round()
        if not is_last and not (rounds and self._has("user after a result")):
            self._say("assistant", **({"content": ""} if self._has("empty reply") else {}))
            if self._has("assistant twice"):
                self._say("assistant")
        if self._has("stray result"):
            self._say("tool", tool_call_id="unheardof")
            self.is_in_order = False
        if self._has("late system"):
            self._say("system")

    def _round(self):
        several = self.quirks & {"parallel calls", "shuffled results", "calls in separate messages"}
        calls = [self._call(number) for number in range(self._random.randint(1, 3) if several else 1)]
        has_ids = "id" in calls[0]
        is_apart = self._has("calls in separate messages")
        for group in [[call] for call in calls] if is_apart else [calls]:
            self._say("assistant", tool_calls=group, **({} if self._has("text with a call") else {"content": ""}))
        if self._has("message before a result"):
            self._say(self._random.choice(["user", "system"]))
        if self._has("reply before a result"):
            self._say("assistant")
        if self._late and self._random.random() < 0.5:
            self.messages.append(self._late.pop(0))
        results = []
        for number, call in enumerate(calls):
            # A stray result is taken for that of an open call, so the two quirks don't mix.
            if has_ids and "stray result" not in self.quirks and self._has("unanswered call"):
                self.is_in_order &= number == len(calls) - 1 and not (is_apart and number)
                continue
            text = "" if self._has("empty result") else self._marker("result")
            self.results.append((call, text))
            # Some templates drop a result that is apart from its call, and an empty one has no marker to show that.
            self.is_in_order &= bool(text) or "tool_calls" in self.messages[-1]
            content = text or self._random.choice(["", [], None])
            results.append({"role": "tool", "content": content} | ({"tool_call_id": call["id"]} if has_ids else {}))
        if has_ids and self._has("shuffled results"):
            self._random.shuffle(results)
            self.is_in_order &= len(results) < 2
        if results and has_ids and not self.quirks & {"reused ids", "stray result"} and self._has("late result"):
            self._late.append(results.pop())
            self.is_in_order = False
        self.messages += results

    def _call(self, number):
        arguments = json.dumps({"a": self._marker("argument"), "b": [1, {"c": None}]})
        if self._has("cut-off call"):
            arguments = arguments[: arguments.index('", "b"')]
        elif self._has("listed arguments"):
            arguments = json.dumps([self._marker("argument")])
        call = {"type": "function", "function": {"name": f"fn{next(self._numbers)}n", "arguments": arguments}}
        if self._has("arguments under another key"):
            call["function"][self._random.choice(["args", "parameters", "input"])] = call["function"].pop("arguments")
        if "no ids" in self.quirks:
            return call
        if "reused ids" in self.quirks:
            return call | {"id": f"call_{number}"}
        spelling = self._random.choice(["call_{:024}", "toolu_{:022}", "{}"]) if self._has("foreign ids") else "{:09}"
        return call | {"id": spelling.format(next(self._numbers))}

    def _tool(self):
        definitions = {}

        def record(depth):
            names = [self._marker("field"), "type" if self._has("keyword as a field") else self._marker("field")]
            return {"type": "object", "properties": {name: field(depth) for name in names}, "required": names[:1]}

        def field(depth):
            schema = {"type": "string", "enum": [self._marker("value")]}
            if self._has("integer enum"):
                schema = {"type": "integer", "enum": [1, 2], "default": 1}
            elif depth and self._has("recursive schema"):
                schema = {"$ref": "#"}
            elif depth < 2 and self._has("$ref"):
                name = f"D{next(self._numbers)}"
                definitions[name] = record(depth + 1)
                schema = {"$ref": f"#/$defs/{name}"}
            elif depth < 2 and self.quirks & {"list of objects", "recursive schema"}:
                schema = {"type": "array", "items": record(depth + 1)}
            if self._has("optional"):
                schema = {"anyOf": [schema, {"type": "null"}], "default": None}
            return schema | {"description": self._marker("description")}

        parameters = record(0) | ({"$defs": definitions} if definitions else {})
        function = {"name": "lookup", "description": self._marker("tool"), "parameters": parameters}
        return {"type": "function", "function": function}

    def fault_in(self, prompt):
        """Says what the prompt has lost or garbled, if anything."""
        for marker in MARKER.findall(json.dumps([self.messages, self.tools])):
            if marker not in prompt:
                return f"drops a {marker[2:].rstrip('z0123456789')} text"
        for message in self.messages:
            if any(call["function"]["name"] not in prompt for call in message.get("tool_calls", ())):
                return "drops a call's name"
            parts = message["content"]
            if parts and isinstance(parts, list) and parts[0]["text"] + parts[1]["text"] in prompt:
                return "runs parts together"
        positions = [prompt.index(text) for _, text in self.results if text]
        if positions != sorted(positions):
            return "has results out of order"
        counts = collections.Counter(NAME.findall(prompt))
        for call, text in self.results:
            name, before = call["function"]["name"], prompt[: prompt.index(text)]
            if text and NAME.findall(MARKER.split(before)[-1])[-1:] not in ([], [name]):
                return "gives a result another call's name"
            if counts[name] < max(counts.values()):
                return "names some results and not others"
            is_labelled = counts[name] > 1 or prompt.count(call.get("id", "no id")) > 1
            since_call = before.partition(MARKER.findall(json.dumps(call))[0])[2]
            if not is_labelled and re.search(r"zz(user|result).*zzargument", since_call, re.DOTALL):
                return "shows a result as that of a later call"
        return None


class Subject:
    """Renders with one template, as the engine does and as transformers does."""

    def __init__(self, folder, template):
        self._template = template
        self._tokenizer = Tokenizer(ModelFiles(str(folder)), "llama", template, False)
        self._writer = ChatWriter(self._tokenizer, None)
        self._theirs = transformers.AutoTokenizer.from_pretrained(folder)
        ask, reply = {"role": "user", "content": "zqz"}, {"role": "assistant", "content": "zaz"}
        asked, answered = (self.theirs(chat, [], False) or "" for chat in ([ask], [ask, reply]))
        self._turn_end = answered.partition("zaz")[2].strip()
        self._turn_start = (self.theirs([ask], []) or "").removeprefix(asked).strip().partition("\n")[0]

    def ours(self, messages, tools=(), **options):
        params = SamplingParams(tools=tools or None, **options)
        chat = self._writer.take(messages, [tool.shown for tool in read_tools(params)], params)
        return self._tokenizer.unshield(self._writer.write(chat, params.continue_final_message, datetime.now()).text)

    def theirs(self, messages, tools, opens_turn=True):
        """Returns None where the template refuses. Templates take arguments as objects."""
        messages = json.loads(json.dumps(messages))
        for message in messages:
            message["content"] = message["content"] or ""
            if message["role"] == "developer" and not re.search("['\"]developer", self._template):
                message["role"] = "system"
            for function in (call["function"] for call in message.get("tool_calls", ())):
                function["arguments"] = function.pop(next(key for key in function if key != "name"))
                if function["arguments"][-1] in "}]":
                    function["arguments"] = json.loads(function["arguments"])
        try:
            return self._theirs.apply_chat_template(
                messages, tools or None, chat_template=self._template, tokenize=False, add_generation_prompt=opens_turn
            )
        except Exception:
            return None

    def _fault_in(self, conversation, prompt):
        if self._turn_end and self._turn_end in prompt:
            rest = prompt.rpartition(self._turn_end)[2]
            if not rest.strip() or ("zzargument" in rest and self._turn_start not in rest):
                return "leaves no turn open"
        return conversation.fault_in(prompt)

    def _fault_in_continuing(self, conversation):
        """A last message with calls may be refused, but nothing of it may be lost."""
        try:
            prompt = self.ours(conversation.messages, conversation.tools, continue_final_message=True)
        except InvalidRequest as error:
            return None if "tool_calls" in str(error) else f"is refused: {error}"
        lost = any(marker not in prompt for marker in MARKER.findall(json.dumps(conversation.messages[-1])))
        return "loses part of the message that is continued" if lost else None

    def check(self, conversation):
        """Returns "fitted", "unchanged" or a fault."""
        given = json.dumps([conversation.messages, conversation.tools])
        try:
            prompt = self.ours(conversation.messages, conversation.tools)
        except InvalidRequest as error:
            return f"is refused: {error}"
        assert json.dumps([conversation.messages, conversation.tools]) == given
        if fault := self._fault_in(conversation, prompt):
            return fault
        if conversation.messages[-1]["role"] == "assistant" and (fault := self._fault_in_continuing(conversation)):
            return fault
        # transformers neither joins parts nor moves reasoning, and no marker shows the loss of a number or a tag.
        if conversation.is_in_order and not conversation.quirks & {
            "parts",
            "reasoning",
            "integer enum",
            "mentioned marker",
        }:
            plain = self.theirs(conversation.messages, conversation.tools)
            if plain == prompt:
                return "unchanged"
            if plain and not self._fault_in(conversation, plain) and not _opens_with_a_call(conversation.messages):
                return "is changed, though it renders whole"
        return "fitted"


def _opens_with_a_call(messages):
    """Llama 3.1 drops such a call, unless a second system message happens to take the user's place before it."""
    roles = ["call" if "tool_calls" in message else message["role"] for message in messages]
    instructions = len(list(itertools.takewhile({"system", "developer"}.__contains__, roles)))
    return instructions > 1 and roles[instructions : instructions + 1] == ["call"]


def conversations(count):
    """Yields conversations with one quirk at first, and then with several."""
    for seed in range(count):
        several = random.Random(seed).sample(QUIRKS, 2 + seed % 7)
        yield seed, Conversation(seed, {QUIRKS[seed % len(QUIRKS)]} if seed < count // 2 else set(several))


def sweep(folder, template, count):
    """Returns the number of conversations with each outcome, and the first example of each fault."""
    subject, outcomes, faults = Subject(folder, template), collections.Counter(), {}
    for seed, conversation in conversations(count):
        outcomes[outcome := subject.check(conversation)] += 1
        if outcome not in ("fitted", "unchanged"):
            faults.setdefault(outcome, (seed, sorted(conversation.quirks)))
    return outcomes, faults


def main(templates=None, count=2000):
    found = (
        {path.stem: path.read_text() for path in sorted(Path(templates).glob("*.jinja"))} if templates else TEMPLATES
    )
    if not found:
        return f"{templates} has no .jinja files."
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(Path(folder), bos_token="<|endoftext|>")
        for name, template in found.items():
            outcomes, faults = sweep(folder, template, int(count))
            print(f"{name}: {outcomes['unchanged']} as transformers renders them, {outcomes['fitted']} others whole")
            for fault, (seed, quirks) in faults.items():
                print(f"  {outcomes[fault]} times, a conversation {fault} (seed {seed}: {', '.join(quirks)})")
            failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
