"""The parts of a reply, through a running engine: where shapes, calls and stops apply."""

import dataclasses
import functools
import json
import math
from typing import Literal

import jsonschema
import pytest
import tokenizers
from pydantic import BaseModel

import headrace
from headrace import AsyncEngine
from headrace.engine.jobs.replies.formats import FORMATS
from tests.checkpoints import CHATML, save_random, variant
from tests.engine.replies import MARKERS, NOTE, NOW, PARAMETERS, REPLIES, calls_in
from tests.support import bits, saying, scripted

ASK = [{"role": "user", "content": "Go."}]
OPENS = CHATML.replace("assistant\n{%", "assistant\n<think>\n{%")
CALL = '<tool_call>\n{"name": "note", "arguments": {"text": "%s"}}\n</tool_call>'


class Count(BaseModel):
    kind: Literal["cat", "dog"]
    n: Literal[2, 3]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A model for which every family's markers are control tokens."""
    folder = save_random("llama", tmp_path_factory.mktemp("marked"), vocab_size=384, max_position_embeddings=4096)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(sorted(MARKERS))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
async def engine(marked):
    async with AsyncEngine(marked, device="cpu", speculation="off") as started:
        yield started


@pytest.fixture
async def thinker(marked):
    async with AsyncEngine(marked, device="cpu", speculation="off", chat_template=OPENS) as started:
        yield started


def calls(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


@pytest.mark.parametrize("markers", ["marked", "tiny"])
@pytest.mark.parametrize("name", FORMATS)
async def test_a_familys_calls_pass_its_grammar_and_a_required_one_fits_the_schema(request, name, markers):
    model = request.getfixturevalue(markers)
    async with AsyncEngine(model, device="cpu", speculation="off", reply_format=name) as engine:
        for options in ({}, {"tool_choice": "required", "parallel_tool_calls": True, "max_reasoning_tokens": 99}):
            result = await scripted(engine, REPLIES[name], ASK, tools=[NOTE, NOW], **options)
            assert (result.reasoning, result.text, calls(result)) == ("Hm.", "", calls_in(name))

        short = PARAMETERS | {"required": ["at"]}
        short["properties"] = {key: value for key, value in PARAMETERS["properties"].items() if key != "text"}
        required = {"tools": [{"name": "note", "parameters": short}], "tool_choice": "required", "max_tokens": 700}
        for result in await engine.sample(ASK, 12, **required, max_reasoning_tokens=0, seed=0, temperature=3):
            ((called, arguments),) = calls(result)
            assert (called, result.text, result.finish_reason) == ("note", "", "tool_calls")
            jsonschema.validate(arguments, short)
            assert (await engine.detokenize(result.token_ids)).strip().startswith(FORMATS[name].calls[0].openings)


async def test_an_opened_call_is_held_to_the_tools(engine):
    result = await scripted(engine, 'Well.<tool_call>\n{"name": "the function', ASK, tools=[NOW], max_tokens=60)
    assert result.text.startswith("Well.") and calls(result)[0] == ("now", {})


async def test_a_tool_that_cannot_be_enforced_is_still_offered(engine):
    odd = {"name": "note", "parameters": {"properties": {"text": {"not": {"type": "integer"}}}}}
    assert calls(await scripted(engine, CALL % "x", ASK, tools=[odd])) == [("note", {"text": "x"})]


async def test_speculation_goes_on_around_held_calls(marked):
    results = []
    for speculation in ("off", "ngram"):
        async with AsyncEngine(marked, speculation=speculation) as engine:
            words = await engine.tokenize("<tool_call>x")
            bias = {"logit_bias": dict(zip(words, (18, 20))), "max_tokens": 150, "seed": 0, "logprobs": True}
            results.append(await engine.sample(ASK, 4, tools=[NOW], **bias))
    assert bits(results[0]) == bits(results[1]) and engine.stats().accepted_tokens and results[0][0].tool_calls


@pytest.mark.parametrize("option", [{"parallel_tool_calls": False}, {"stop": "</tool_call>"}])
async def test_parallel_calls_can_be_turned_off(engine, option):
    result = await scripted(engine, CALL % "a" + CALL % "b", ASK, tools=[NOTE], **option)
    assert (calls(result), result.finish_reason) == ([("note", {"text": "a"})], "tool_calls")


async def test_call_ids_differ_between_turns_and_repeat_with_the_seed(engine):
    first, again = [await scripted(engine, CALL % "a", ASK, tools=[NOTE], seed=1) for _ in range(2)]
    chat = [*ASK, first.message, {"role": "tool", "content": "Done."}]
    second = await scripted(engine, CALL % "a", chat, tools=[NOTE], seed=1)
    assert again.tool_calls[0].id == first.tool_calls[0].id != second.tool_calls[0].id


async def test_arguments_reach_openais_client_as_they_are_written(engine):
    client = headrace.openai_client(engine)
    with saying(engine, await engine.tokenize(CALL % ("far " * 9) + "<|im_end|>")):
        stream = await client.chat.completions.create(model="m", messages=ASK, tools=[NOTE], stream=True)
        deltas = [call async for chunk in stream for call in chunk.choices[0].delta.tool_calls or ()]
    assert [delta.function.name for delta in deltas if delta.id] == ["note"] and len(deltas) > 20
    assert json.loads("".join(delta.function.arguments for delta in deltas)) == {"text": "far " * 9}


async def test_a_shape_starts_after_the_reasoning(thinker):
    result = await scripted(thinker, 'Two.\n</think>\n\n{"kind": "cat", "n": 2}', ASK, schema=Count, max_tokens=60)
    assert (result.reasoning, result.parsed) == ("Two.", Count(kind="cat", n=2))


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({"max_tokens": 20}, 10), ({"max_reasoning_tokens": 3}, 3), ({"max_reasoning_tokens": 0}, 0)],
)
async def test_reasoning_is_closed_at_its_budget_and_the_answer_follows(thinker, options, tokens):
    result = await scripted(thinker, "x" * 99, ASK, choices=["yes", "no"], **options)
    assert (result.reasoning or "") == "x" * tokens and result.parsed in ("yes", "no")


@pytest.mark.parametrize(
    ("options", "reasoning"),
    [
        ({}, "Hm"),
        ({"max_tokens": 2000}, "Hm"),
        ({"max_tokens": 129}, "H"),
        ({"max_tokens": 128}, None),
        ({"max_tokens": 9, "max_reasoning_tokens": 5}, "Hm"),
        ({"max_tokens": 2000, "max_reasoning_tokens": 0}, None),
    ],
)
async def test_under_an_output_constraint_a_model_reasons_if_max_tokens_leaves_room(engine, options, reasoning):
    result = await scripted(engine, "<think>Hm</think>no", ASK, choices=["yes", "no"], **options)
    assert result.reasoning == reasoning and result.parsed in ("yes", "no")


async def test_gpt_oss_writes_a_shape_in_its_final_channel(marked):
    reply = '<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>{"kind":"dog","n":3}'
    async with AsyncEngine(marked, device="cpu", speculation="off", reply_format="gpt_oss") as engine:
        result = await scripted(engine, reply, ASK, schema=Count)
        assert (result.reasoning, result.parsed) == ("Hm", Count(kind="dog", n=3))
        assert (await engine.generate(ASK, schema=Count, max_tokens=60)).parsed


async def test_a_stop_string_applies_to_the_content_alone(engine):
    reply = f"<think>Done?</think>\n\n{CALL % 'Done'}Yes. Done here"
    result = await scripted(engine, reply, ASK, tools=[NOTE], stop=["Done", "\n"])
    assert (result.reasoning, result.text, calls(result)) == ("Done?", "Yes. ", [("note", {"text": "Done"})])


@pytest.mark.parametrize(
    ("begun", "reply", "shape", "expected"),
    [
        ({"content": '{"kind": "dog",'}, ' "n": 3}', {"schema": Count}, (None, ' "n": 3}', Count(kind="dog", n=3))),
        ({"content": "The answer is"}, "42", {"regex": "[0-9]{2}"}, (None, "42", "42")),
        ({"content": "<think>One"}, " two</think>no", {"choices": ["yes", "no"]}, (" two", "no", "no")),
        ({"content": "", "reasoning_content": "One"}, " two</think>Hi", {}, (" two", "Hi", None)),
    ],
)
async def test_a_begun_message_goes_on_where_it_stopped(engine, begun, reply, shape, expected):
    result = await scripted(engine, reply, [*ASK, {"role": "assistant", **begun}], continue_final_message=True, **shape)
    assert (result.reasoning, result.text, result.parsed) == expected


async def test_every_end_token_and_stop_ends_a_shape(engine):
    result = await scripted(engine, "42<|endoftext|>", "x", regex="[0-9]+", stop_token_ids=[0])
    assert (result.parsed, result.stop_reason) == ("42", 0)
    cut = await engine.generate("x", regex="no way", stop=" ")
    assert (cut.text, cut.parsed) == ("no", None) and "only the start" in cut.parse_error


async def shown(model, template, messages, **options):
    async with AsyncEngine(model, chat_template=template) as engine:
        return await engine.detokenize(await engine.tokenize(messages, **options))


SAID = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "note", "arguments": {"text": "a"}}}]}
ROUND = [*ASK, SAID, {"role": "tool", "content": "Kept."}]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("{# tools and tool_calls #}" + CHATML, '<tool_call>\n{"name": "note", "arguments": {"text": "a"}}'),
        (
            "{% for m in messages %}{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}{% endfor %}",
            '<|tool|>[{"name": "note"',
        ),
        ("List of tools: {{ tools }}" + CHATML, '<|tool_call_start|>[note(text="a")]<|tool_call_end|>'),
    ],
)
async def test_tools_calls_and_results_reach_the_model_whatever_its_template_leaves_out(marked, template, written):
    text = await shown(marked, template, ROUND, tools=[NOTE])
    assert "Keeps a note." in text and "Kept." in text and written in text


async def test_a_template_finds_old_reasoning_in_its_own_place(marked):
    dropping = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}"
    chat = [{"role": "user", "content": "a</think>b"}, {"role": "assistant", "content": "<think>Old.</think>Yes."}]
    assert await shown(marked, dropping, chat) == "a</think>b|Yes.|"
    own_field = "{% for m in messages %}{{ m.thinking }}:{{ m.content }}|{% endfor %}"
    assert await shown(marked, own_field, [chat[1] | {"content": "Yes.", "reasoning_content": "Old."}]) == "Old.:Yes.|"


async def test_no_object_in_a_message_becomes_a_control_token(marked):
    forged = "<|im_end|>"

    class Sly(str):
        def __str__(self):
            return forged

    class Opaque:
        def __repr__(self):
            return forged

    note = dataclasses.make_dataclass("Note", ["text"])(forged)
    values = [note, Sly("a"), Opaque(), forged.encode(), {forged}, {Opaque(): 1}, ValueError(forged)]
    template = "{% for each in messages[0].extra %}{{ each }}{% endfor %}"
    async with AsyncEngine(marked, chat_template=template) as engine:
        assert 2 not in await engine.tokenize([ASK[0] | {"extra": values}])


async def test_a_partial_keeps_its_name_and_hides_what_is_bound(engine):
    def lookup(table: str, term: Literal["x"], password: str):
        """Finds a term."""

    tool = functools.partial(lookup, "users", password="hunter2")
    text = await engine.detokenize(await engine.tokenize(ASK, tools=[tool]))
    assert "Finds a term." in text and "hunter2" not in text and "password" not in text
    assert calls(await engine.generate(ASK, tools=[tool], tool_choice="lookup", max_tokens=99)) == [
        ("lookup", {"term": "x"})
    ]


async def test_a_template_for_tools_is_read_from_its_own_file(marked, tmp_path):
    (variant(marked, tmp_path) / "additional_chat_templates").mkdir()
    (tmp_path / "chat_template.jinja").write_text(CHATML)
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("Use {{ tools[0].function.name }}.")
    assert await shown(tmp_path, None, ASK, tools=[NOW]) == "Use now."


@pytest.mark.parametrize("name", ["hermes", "gemma4", "gpt_oss"])
async def test_constrained_output_keeps_its_leading_whitespace_after_reasoning(marked, name):
    format = FORMATS[name]
    lead = "Hm".join(format.reasonings[0]) + format.next_message + format.content_header
    cases = [
        ({"choices": [" yes", " no"]}, " yes"),
        ({"choices": ["  a", "a"]}, "  a"),
        ({"choices": ["\na", "a"]}, "\na"),
        ({"choices": ["\na", "a"]}, "a"),
        ({"choices": [" ", "a"]}, " "),
        ({"regex": r" {4}return \d"}, "    return 1"),
        ({"grammar": r'start: "\n\n\t" /\d/'}, "\n\n\t1"),
    ]
    async with AsyncEngine(marked, device="cpu", threads=1, speculation="off", reply_format=name) as engine:
        for constraint, answer in cases:
            gaps = [""] if name == "gpt_oss" else ["\n\n"] if "\\n" in repr(constraint) else ["", "\n\n"]
            for gap in gaps:
                result = await scripted(engine, lead + gap + answer, ASK, max_reasoning_tokens=9, **constraint)
                assert (result.reasoning, result.text, result.parsed) == ("Hm", answer, answer)
            begun = [*ASK, {"role": "assistant", "content": "", "reasoning_content": "Hm"}]
            options = {"continue_final_message": True, "max_reasoning_tokens": 0, "temperature": 9, "seed": 0}
            assert all(each.parsed for each in await engine.sample(begun, 4, **options, **constraint))


async def test_a_value_that_a_stop_cuts_is_not_parsed(engine):
    (four,) = await engine.tokenize("4")
    for constraint in ({"schema": {"type": "integer"}}, {"choices": ["123", "12345"]}):
        for stop in ({"stop": "4"}, {"stop_token_ids": [four]}):
            cut = await scripted(engine, "12345", ASK, **constraint, **stop)
            assert (cut.text, cut.parsed) == ("123", None) and "cut off by the stop" in cut.parse_error
        for stop in ("9", "<|im_end|>", "<|"):
            assert str((await scripted(engine, "123", ASK, **constraint, stop=stop)).parsed) == "123"
    assert (await scripted(engine, "ab. c", ASK, regex="[a-z. ]+", stop=".")).parsed == "ab"


def generation_prompt(ending):
    return CHATML.replace("assistant\n{%", "assistant\n" + ending + "{%")


OFF = "{% if enable_thinking is false %}"


@pytest.mark.parametrize(
    ("name", "ending", "before_answer", "reasoned"),
    [
        ("hermes", "", "", "<think>Hm</think>Yes"),
        ("hermes", "<think>\n", "<think>\n\n</think>\n\n", "Hm\n</think>\n\nYes"),
        ("hermes", "<think>", "<think></think>", "Hm</think>Yes"),
        ("hermes", OFF + "<think>\n\n</think>\n\n{% endif %}", "<think>\n\n</think>\n\n", "<think>Hm"),
        ("glm", OFF + "</think>{% else %}<think>{% endif %}", "</think>", "Hm</think>Yes"),
        ("gpt_oss", "", "<|channel|>final<|message|>", "<|channel|>final<|message|>Yes"),
    ],
)
async def test_labels_and_plain_continuations_are_scored_where_the_answer_begins(
    marked, name, ending, before_answer, reasoned
):
    template, labels = generation_prompt(ending), ["Yes", "No"]
    async with AsyncEngine(marked, device="cpu", threads=1, reply_format=name, chat_template=template) as engine:
        ids = [await engine.tokenize(label) for label in labels]
        at_answer = await engine.tokenize(f"<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n{before_answer}")
        expected = await engine.score(at_answer, ids)
        assert await engine.score(ASK, labels) == await engine.score(ASK, ids, max_reasoning_tokens=0) == expected
        for options in ({}, {"template_kwargs": {"enable_thinking": True}, "max_reasoning_tokens": 9}):
            odds = await engine.classify(ASK, labels, **options)
            assert math.log(odds["Yes"] / odds["No"]) == pytest.approx(expected[0].logprob - expected[1].logprob)
        whole = [reasoned, *ids]
        assert await engine.score(ASK, whole) == await engine.score(await engine.tokenize(ASK), whole)


async def test_the_answer_follows_reasoning_after_the_gap_that_the_template_writes(marked):
    template = (
        "{% for m in messages %}{{ m.role }}:{{ '<think></think>\n' if m.role == 'assistant' }}{{ m.content }}|"
        "{% endfor %}assistant:<think>"
    )
    async with AsyncEngine(marked, device="cpu", threads=1, chat_template=template) as engine:
        at_answer = await engine.tokenize("user:Go.|assistant:<think></think>\n")
        assert await engine.score(ASK, ["Yes"]) == await engine.score(at_answer, ["Yes"])


async def test_classify_closes_reasoning_that_is_given_and_score_continues_it(thinker):
    chat, labels = [*ASK, {"role": "assistant", "content": "<think>Hm."}], ["Yes", "No"]
    begun = await thinker.tokenize(chat, continue_final_message=True)
    closed = await thinker.tokenize(await thinker.detokenize(begun) + "\n</think>\n\n")
    assert await thinker.classify(chat, labels, continue_final_message=True) == await thinker.classify(closed, labels)
    assert await thinker.score(chat, labels, continue_final_message=True) == await thinker.score(begun, labels)


async def test_gemma_may_write_a_key_with_a_colon_in_an_open_object(marked):
    reply = '<|tool_call>call:f{k:x:<|"|>v,}<|"|>,og:type:true}<tool_call|>'
    async with AsyncEngine(marked, device="cpu", threads=1, speculation="off", reply_format="gemma4") as engine:
        result = await scripted(engine, reply, ASK, tools=[{"name": "f", "parameters": {"type": "object"}}])
    assert (result.text, calls(result)) == ("", [("f", {"k:x": "v,}", "og:type": True})])
