"""Where a reply and its parts end, however the reply is tokenized and wherever it is cut.

Set REPLY_SWEEP=full to cut each format's reply at every token, and TEMPLATES to a folder of further chat templates.
"""

import asyncio
import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest
import tokenizers

from headrace import AsyncEngine, InvalidRequest, Request
from headrace.engine.jobs.generation import Generation
from headrace.engine.jobs.replies.formats import FORMATS
from headrace.engine.jobs.scoring import predicted_positions
from headrace.sdk.protocols.openai.calls import PartReader
from headrace.sdk.protocols.openai.tools import Tools
from tests.checkpoints import CHATML, save_random
from tests.engine.replies import MARKERS, NOTE, NOW, REPLIES, calls_in, left_open
from tests.support import bits, start_together

ASK = [{"role": "user", "content": "Go."}]
OPENS = CHATML.replace("assistant\n{%", "assistant\n<think>\n{%")
START, END = "<|im_start|>", "<|im_end|>"
IS_FULL = os.environ.get("REPLY_SWEEP") == "full"


def add_special_tokens(folder, texts):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(sorted(texts))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A model for which every family's markers are special tokens."""
    folder = save_random("llama", tmp_path_factory.mktemp("marked"), vocab_size=384, max_position_embeddings=4096)
    return add_special_tokens(folder, MARKERS)


@pytest.fixture
def recites(monkeypatch):
    """A request whose metadata is a list of token ids generates those, whatever its mask allows."""
    take = Generation.take

    def recite(job, scheduled, sampled):
        tokens = list(sampled.tokens)
        for row, position in enumerate(predicted_positions(scheduled), scheduled.row):
            if job.ticket.task.metadata and position >= job.sequence.prompt_length:
                tokens[row] = job.ticket.task.metadata[position - job.sequence.prompt_length]
        return take(job, scheduled, sampled._replace(tokens=tokens))

    monkeypatch.setattr(Generation, "take", recite)


def start(model, **options):
    return AsyncEngine(model, device="cpu", threads=1, speculation="off", **options)


async def say(engine, reply, prompt=ASK, **options):
    ids = await engine.tokenize(reply + END) if isinstance(reply, str) else reply
    return await engine.generate(Request(prompt, metadata=ids), **options)


def parts(result):
    return result.reasoning or "", result.text, [(call.name, call.arguments) for call in result.tool_calls]


async def both_ways(engine, ids, prompt=ASK, **options):
    """Returns the whole reply, having checked that a stream's tokens and its completion agree with it."""
    whole = await say(engine, ids, prompt, **options)
    stream = engine.stream(Request(prompt, metadata=ids), **options)
    tokens = [token async for token in stream]
    joined = (
        "".join(token.reasoning for token in tokens),
        "".join(token.text for token in tokens),
        [(call.name, call.arguments) for token in tokens for call in token.tool_calls],
    )
    assert joined == parts(stream.completion) == parts(whole), options
    assert tokens[-1].finish_reason == stream.completion.finish_reason == whole.finish_reason
    return whole


@pytest.mark.parametrize("name", FORMATS if IS_FULL else ["hermes", "gemma4", "gpt_oss"])
async def test_a_reply_that_is_cut_at_any_token_is_the_same_streamed_or_whole(marked, recites, name):
    format, rng = FORMATS[name], random.Random(name)
    opening, closing = format.reasonings[0]
    spoken = f"{opening}\nHm, é.\n{closing}{format.next_message}{format.content_header}\n世界 <{START}b> {opening} \n"
    cases = [(spoken, {}), (spoken, {"stop": "never"}), (spoken, {"skip_special_tokens": False})]
    tools = {"tools": [NOTE, NOW]}
    cases += [(REPLIES[name], tools), (REPLIES[name], tools | {"stop": ["\n", '"', ":"]}), (left_open(name), tools)]
    async with start(marked, reply_format=name) as engine:
        for reply, options in cases:
            ids = await engine.tokenize(reply + END)
            cuts = range(1, len(ids)) if IS_FULL else rng.sample(range(1, len(ids)), 2)
            *results, whole = await asyncio.gather(
                *(both_ways(engine, ids, max_tokens=cut, **options) for cut in (*cuts, len(ids)))
            )
            assert parts(whole)[::2] == (("Hm.", calls_in(name)) if "tools" in options else ("Hm, é.", []))
            for cut, result in zip(cuts, results):
                assert (result.finish_reason, result.token_ids) == ("length", ids[:cut]), result.text
                assert parts(result)[2] == calls_in(name)[: len(result.tool_calls)]


@pytest.mark.parametrize("name", FORMATS)
async def test_a_call_that_is_cut_off_before_its_arguments_is_never_content_over_http(marked, recites, name):
    reply = REPLIES[name].replace('{"name"', '<|python_tag|>{"name"', 1) if name == "llama3" else REPLIES[name]
    async with start(marked, reply_format=name) as engine:
        ids = await engine.tokenize(reply.partition("days")[0])

        async def cut_at(count):
            reader, stream = (
                PartReader(Tools()),
                engine.stream(Request(ASK, metadata=ids), tools=[NOTE], max_tokens=count),
            )
            read = [reader.read(token) async for token in stream]
            names = [piece.tool.name for each in read for piece in each.calls if piece.is_first]
            return await engine.detokenize(ids[:count]), "".join(each.text for each in read), names

        for said, content, names in await asyncio.gather(*map(cut_at, range(1, len(ids) + 1))):
            if FORMATS[name].calls[0].openings[name == "llama3"] in said:
                usual = '">' if "invoke" in reply else "."
                after_name = r"(:0<|\n```json)" if name in ("kimi", "deepseek_r1") else usual
                is_named = re.search(f"note{after_name}", said, re.DOTALL)
                assert (content, names) == ("", ["note"] if is_named else []), said


@pytest.mark.parametrize("markers", ["marked", "tiny"])
@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"llama3"}) if IS_FULL else ["hermes", "deepseek", "gpt_oss"])
async def test_a_required_call_ends_open_reasoning(request, recites, name, markers):
    async with start(request.getfixturevalue(markers), reply_format=name) as engine:
        required = {"tool_choice": "required", "parallel_tool_calls": True, "max_reasoning_tokens": 99}
        result = await say(engine, left_open(name), tools=[NOTE, NOW], **required)
    assert parts(result) == ("Hm.", "", calls_in(name))


async def test_a_call_that_ends_the_reasoning_is_held_to_its_schema(marked):
    tool = {"name": "pick", "parameters": {"properties": {"n": {"const": 7}}, "required": ["n"]}}
    begun = {"role": "assistant", "content": '<think>Hm.<tool_call>\n{"name": "pick", "arguments": {'}
    async with start(marked) as engine:
        result = await engine.generate([*ASK, begun], tools=[tool], continue_final_message=True, max_tokens=30, seed=0)
    assert parts(result)[2][:1] == [("pick", {"n": 7})]


@pytest.mark.parametrize("tools", [None, [NOW]], ids=["plain", "tools"])
@pytest.mark.parametrize("reply", [' a <b> {"c": 1} \n d', '{"name": "Ada"}', "<think>a </b> c"])
async def test_a_reply_that_is_continued_from_any_point_repeats_nothing(tiny, recites, reply, tools):
    async with start(tiny) as engine:
        for cut in range(len("<think>a") if "<think>" in reply else 1, len(reply)):
            chat = [*ASK, {"role": "assistant", "content": reply[:cut]}]
            result = await say(engine, reply[cut:], chat, tools=tools, continue_final_message=True)
            assert (result.reasoning or "") + result.text == reply[cut:]


async def spellings(engine, text, rng, count):
    """Tokenizes the text whole, by character, and in random pieces. A special token may come out as ordinary ones."""
    cuts = [[], range(len(text)), *(sorted(rng.sample(range(len(text)), 3)) for _ in range(count))]
    pieces = [[text[a:b] for a, b in itertools.pairwise([0, *each, len(text)]) if a < b] for each in cuts]
    return [[token for piece in each for token in await engine.tokenize(piece)] for each in pieces]


STOPPED = f"The other dog é\n{START}user <b> runs"


@pytest.mark.parametrize("setting", ["text", "chat", "tools", "kept"])
async def test_a_stop_ends_the_text_at_the_same_place_under_every_tokenization(tiny, recites, setting):
    rng = random.Random(0)
    prompt = "x" if setting == "text" else ASK
    options = {"tools": {"tools": [NOW]}, "kept": {"skip_special_tokens": False}}.get(setting, {})
    cases = [
        (["other"], "The "),
        (["é"], "The other dog "),
        ([" dog", "o"], "The "),
        ([" other", "th"], "The o"),  # the first to be complete, even within one token
        ([START], "The other dog é\n"),
        (["<|"], "The other dog é\n"),
        ([f"\n{START}"], "The other dog é"),
        ([f"é\n{START}us", "runs"], "The other dog "),
        ([f"{START}user <"], "The other dog é\n"),
    ]
    async with start(tiny) as engine:
        for ids, (stops, expected) in itertools.product(await spellings(engine, STOPPED, rng, 2), cases):
            result = await both_ways(engine, [*ids, 2], prompt, stop=stops, **options)
            assert (result.text, result.finish_reason) == (expected, "stop") and result.stop_reason in stops


@pytest.mark.parametrize(
    ("reply", "options", "expected"),
    [
        (f"a{START}b c", {"stop": "ab"}, ""),  # the text has it, once the special token is skipped
        (f"a{START}b", {"stop": "start"}, "ab"),
        (f"a{START}b", {"stop": f"a{START}c"}, "ab"),
        (f" \n{START}b", {"stop": f"\n{START}"}, " "),
        ("a\n", {"stop": f"\n{END}"}, "a"),
        (f"<think>a{START}</think>b", {"stop": START}, "b"),
        ("xyzxy", {"stop": "xy", "min_tokens": 2}, ""),
        ("xyzxy", {"stop": "xy", "min_tokens": 3}, "xyz"),
    ],
)
async def test_stops_around_skipped_tokens_and_min_tokens(tiny, recites, reply, options, expected):
    async with start(tiny) as engine:
        assert (await both_ways(engine, await engine.tokenize(reply + END), **options)).text == expected


@pytest.mark.parametrize("prompt", ["x", ASK], ids=["text", "chat"])
async def test_no_tokenization_spells_a_bad_word(tiny, prompt):
    async with start(tiny) as engine:
        pieces = ["t", "h", "e", " ", "he", " the", "the", " other", "é", START]
        allowed = list({token for piece in pieces for token in await engine.tokenize(piece)})
        options = {"allowed_token_ids": allowed, "temperature": 50, "max_tokens": 60, "seed": 0}
        free = await engine.sample(prompt, 12, **options)
        for words in (["the"], ["he t", "ee"], ["é"], [" th", "h"], ["hth", "tht"]):
            filtered = await engine.sample(prompt, 12, bad_words=words, **options)
            assert any(word in each.text for each in free for word in words)
            assert [each.text for each in filtered for word in words if word in each.text] == []


async def test_a_bad_word_forbids_a_marker_or_special_token_only_as_a_whole(tiny):
    async with start(tiny, chat_template=OPENS) as engine:
        options = {"temperature": 0, "max_tokens": 3, "logit_bias": {1: 100, 2: 50}}
        assert (await engine.generate("x", bad_words=["im", ">"], **options)).token_ids == [1, 1, 1]
        assert (await engine.generate("x", bad_words=START, **options)).token_ids == [2]
        assert (await engine.generate("x", bad_words="start", skip_special_tokens=False, **options)).token_ids == [2]
        assert (await engine.generate(ASK, bad_words="think", choices=["no"], max_reasoning_tokens=2)).parsed == "no"


DRINKS = ["tea", "milk", "hot tea", "hot milk", "skimmed milk", "cold milk", "cold beer", "mild ale"]
QUOTED = " | ".join(map(json.dumps, DRINKS))


@pytest.mark.parametrize(
    "constraint",
    [
        {"choices": DRINKS},
        {"regex": "|".join(DRINKS) + r"|\d+ ml of milk"},
        {"schema": {"enum": DRINKS}},
        {"schema": {"type": "string", "pattern": f"^({'|'.join(DRINKS)})$"}},
        {"grammar": f"start: {QUOTED}"},
        {"grammar": f"root ::= {QUOTED}"},
    ],
    ids=["choices", "regex", "enum", "pattern", "lark", "gbnf"],
)
async def test_bad_words_leave_the_other_answers_of_a_constraint(tiny, constraint):
    async with start(tiny) as engine:
        results = await engine.sample(ASK, 16, bad_words=["milk", "beer"], temperature=50, seed=0, **constraint)
    assert {each.parsed for each in results} == {"tea", "hot tea", "mild ale"}


async def test_bad_words_that_leave_no_choice_are_refused(engine):
    with pytest.raises(InvalidRequest, match="bad_words"):
        await engine.generate(ASK, choices=["milk", "oat milk"], bad_words="milk")


async def test_stops_and_bad_words_are_batch_invariant_under_preemption_and_speculation(tiny):
    prompts, runs = [f"{n} the the the the" for n in range(8)], []
    for crowded in (False, True):
        pressure = {"kv_cache_tokens": 128, "preemption": "recompute", "speculation": "ngram"} if crowded else {}
        async with AsyncEngine(tiny, device="cpu", threads=1, **{"speculation": "off", **pressure}) as engine:
            bias = dict.fromkeys([*await engine.tokenize(" thex"), *await engine.tokenize("q"), 1], 30)
            options = {"logit_bias": bias, "temperature": 3, "seed": 0, "max_tokens": 50, "logprobs": True}
            results = []
            for rule in ({"bad_words": ["xx", "eq"]}, {"bad_words": "q"}, {"stop": f"x{START}{START}"}):
                start_together(engine, len(prompts))
                results += await engine.generate_many(prompts, on_error="raise", **options, **rule)
            runs.append((bits(results), [each.text for each in results]))
    assert runs[0] == runs[1] and engine.stats().preemptions and engine.stats().accepted_tokens


def template_of(turn):
    return "{% for m in messages %}" + turn + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (CHATML.replace(END, "<|endoftext|>"), "<|endoftext|>"),
        (template_of("{{ m.role }}: {{ m.content }} <|endoftext|>\n"), "<|endoftext|>"),
        (template_of(START + "{{ m.role }}\n{{ m.content }}"), START),
        (CHATML.replace(END, "<|unknown|>"), "<|unknown|>"),
        (template_of("### {{ m.role }}:\n{{ m.content }}\n\n") + "### assistant:\n", "\n\n### user:"),
    ],
    ids=["token", "spaced token", "next header", "spelled token", "text"],
)
async def test_a_turn_ends_where_the_template_ends_turns(tiny, recites, template, ending):
    async with start(tiny, chat_template=template) as engine:
        result = await both_ways(engine, await engine.tokenize(f"Yes.{ending}More{END}"))
        assert (result.text, result.finish_reason) == ("Yes.", "stop")
        assert "More" in (await say(engine, f"Yes.{ending}More", ignore_eos=True, stop_token_ids=[2])).text
        assert "More" in (await say(engine, f"Yes.{ending}More", "A raw prompt")).text


@pytest.mark.parametrize(
    "path", sorted(Path(os.environ.get("TEMPLATES", "none")).glob("*.jinja")), ids=lambda p: p.stem
)
async def test_a_given_template_ends_its_turns(tmp_path, recites, path):
    source = path.read_text()
    save_random("llama", tmp_path, vocab_size=400, max_position_embeddings=4096)
    add_special_tokens(tmp_path, set(re.findall(r"<[|｜][^<>\s]+[|｜]>|<\w+\|>|<\|\w+>|\[/?[A-Z_]{4,}\]|</s>", source)))
    async with start(tmp_path, chat_template=source) as engine:
        text = await engine.detokenize(await engine.tokenize([*ASK, {"role": "assistant", "content": "Yes."}, *ASK]))
        rest = text.partition("Yes.")[2].replace("<|end|>", "<|return|>" if "<|return|>" in source else "<|end|>")
        result = await say(engine, f"Yes.{rest}More")
    assert "".join(parts(result)[:2]).strip() == "Yes."
