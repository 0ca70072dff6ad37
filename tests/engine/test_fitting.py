"""Every text, call and result of a conversation reaches the prompt, whatever the chat template drops or refuses."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from headrace import AsyncEngine, InvalidRequest
from tests.checkpoints import CHATML, save_tokenizer
from tests.engine.conversations import QUIRKS, Subject, sweep
from tests.engine.templates import TEMPLATES
from tests.support import scripted

PLAIN = "takes anything"
ONE_SYSTEM = "has one system message, and lists arguments"
ONE_CALL = "shows one call, and names results after the latest"
NINE = "alternates around calls, with ids of nine characters"
PATH = {"type": "object", "properties": {"path": {"enum": ["a.py", "b.py"]}}, "required": ["path"]}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*names, content=""):
    made = [{"id": f"id of {name}", "function": {"name": name, "arguments": "{}"}} for name in names]
    return say("assistant", content, tool_calls=made)


def result(name, content):
    return say("tool", content, tool_call_id=f"id of {name}")


ASK = say("user", "Go.")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tokenizer(made := tmp_path_factory.mktemp("tokenizer"))
    return made


@pytest.fixture
def render(folder):
    return lambda template, *given, **options: Subject(folder, TEMPLATES.get(template, template)).ours(
        *given, **options
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_generated_conversations_arrive_whole_and_are_changed_only_if_they_must_be(folder, name):
    outcomes, faults = sweep(folder, TEMPLATES[name], 4 * len(QUIRKS))
    assert faults == {}
    assert outcomes["fitted"] and (outcomes["unchanged"] > 40 or name != PLAIN)


def test_leading_instructions_are_joined_and_a_late_one_keeps_its_place(render):
    start = [say("system", "A"), say("developer", "B"), ASK, say("assistant", "Yes.")]
    fitted = [say("system", "A\n\nB"), *start[2:], say("user", "C\n\nMore.")]
    for name in (ONE_SYSTEM, ONE_CALL):
        assert render(name, [*start, say("system", "C"), say("user", "More.")]) == render(name, fitted)
        assert render(name, fitted).startswith(render(name, start).removesuffix("<|im_start|>assistant\n"))


def test_results_take_the_order_of_their_calls_and_a_missing_one_keeps_its_place(render):
    given = [ASK, calls("a", "b", "c"), result("c", "3"), result("b", "2")]
    ordered = [*given[:2], result("a", "(no result)"), result("b", "2"), result("c", "3")]
    assert render(PLAIN, given) == render(PLAIN, ordered)


def test_parallel_calls_are_made_one_after_the_other(render):
    text = render(ONE_CALL, [ASK, calls("a", "b"), result("b", "2"), result("a", "1")])
    assert text == render(ONE_CALL, [ASK, calls("a"), result("a", "1"), calls("b"), result("b", "2")])


def test_text_that_the_template_drops_beside_a_call_stays_in_the_calls_turn(render):
    text = render(NINE, [ASK, calls("a", content=r"I look \1."), result("a", "1"), say("assistant", "Yes."), ASK])
    id = text.partition("[CALL_ID]")[2][:9]
    assert text == rf"[INST]Go.[/INST]I look \1.[TOOL_CALLS]a[CALL_ID]{id}[ARGS]{{}}[RESULT]{id}1Yes.[INST]Go.[/INST]"


@pytest.mark.parametrize("label", ["", "{{ loop.previtem.tool_calls[0].function.name if m.role == 'tool' }}"])
def test_a_call_that_is_named_by_its_id_gets_kimis_numbering(render, label):
    template = TEMPLATES["names calls by their ids"].replace("{{ m.content }}", "{{ m.content }}" + label)
    text = render(template, [ASK, calls("a"), result("a", "1"), calls("b"), result("b", "2")])
    assert "|>functions.a:0 {}" in text and "|>functions.b:1 {}" in text and "tool\nfunctions.b:1 2" in text


def test_text_joins_the_reasoning_before_a_call_only_if_the_template_takes_just_one(render):
    chat = [ASK, calls("a", content="So.") | {"reasoning_content": "Hm."}, result("a", "1")]
    both = TEMPLATES[PLAIN].replace("{{ m.content }}", "({{ m.thinking }}){{ m.content }}")
    assert "(Hm.)So.<tool_call>" in render(both, chat)
    one = both.replace("({{", "{{ raise_exception('Not both.') if m.thinking and m.content }}({{")
    assert "(Hm.\n\nSo.)<tool_call>" in render(one, chat)


def test_a_cut_off_call_is_shown_as_it_was_written(render):
    cut = say("assistant", None, tool_calls=[{"function": {"name": "a", "arguments": '{"x": "un'}}])
    assert '<function=a><parameter=arguments>{"x": "un<|im_end|>' in render(ONE_SYSTEM, [ASK, cut, say("tool", "No.")])


@pytest.mark.parametrize("content", [[], None, [{"type": "text", "text": ""}]])
def test_an_empty_result_is_empty_text(render, content):
    assert render(PLAIN, [ASK, calls("a"), result("a", content)]) == render(PLAIN, [ASK, calls("a"), result("a", "")])


def test_text_parts_do_not_run_together(render):
    parts = [{"type": "text", "text": text} for text in ("One.", "Two", "", " three\n", "Four")]
    assert render("{{ messages[0].content }}", [say("user", parts)]) == "One.\nTwo three\nFour"


def test_a_template_that_reads_only_parts_can_continue_a_message(render):
    text = render("reads only parts", [ASK, say("assistant", "It is")], continue_final_message=True)
    assert text == "user: Go.<|im_end|>assistant: It is"


def test_a_marker_in_an_answer_is_not_taken_for_the_end_of_its_reasoning(render):
    reply = say("assistant", "Write </think> last.", reasoning_content="Hm.")
    dropping = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}"
    assert render(dropping, [ASK, reply, ASK]) == "Go.|Write </think> last.|Go.|"


def test_a_conversation_that_cannot_be_fitted_is_refused_with_the_templates_reason(render):
    with pytest.raises(InvalidRequest, match="Too chatty"):
        render("{{ raise_exception('Too chatty') if messages | length > 2 }}", [ASK, say("assistant", "A"), ASK])


class Address(BaseModel):
    street: str = Field(description="With the number.")
    kind: Literal["home", "work"] | None = None


def test_references_are_inlined_and_the_schema_is_quoted_only_if_that_is_not_enough(render):
    def send(to: Address | None = None):
        """Sends it."""

    def send_all(to: list[Address]):
        """Sends them."""

    assert render(ONE_CALL, [ASK], [send]).startswith(
        "send // Sends it. to (): object street (With the number.):  ;kind (): home|work ;;"
    )
    quoted = render(ONE_CALL, [ASK], [send_all]).partition("Sends them. The JSON Schema of its arguments: ")[2]
    assert json.JSONDecoder().raw_decode(quoted)[0]["$defs"]["Address"] == Address.model_json_schema()


def test_references_that_would_multiply_are_not_inlined(render):
    levels = {
        f"L{n}": {"type": "object", "properties": {name: {"$ref": f"#/$defs/L{n + 1}"} for name in "abcd"}}
        for n in range(10)
    }
    schema = {"$ref": "#/$defs/L0", "$defs": levels | {"L10": {"type": "string", "description": "The leaf."}}}
    assert render(ONE_CALL, [ASK], [{"name": "f", "parameters": schema}]).count("The leaf.") == 1


@pytest.mark.parametrize("name", ["enable_thinkng", "enableThinking", "Mood", "moood"])
def test_a_misspelled_variable_is_refused(render, name):
    template = "{{ mood }}" + CHATML
    with pytest.raises(InvalidRequest, match=f"'{name}'.*Did you mean (mood|enable_thinking)"):
        render(template, [ASK], template_kwargs={name: 1})
    others = {"mood": "calm", "enable_thinking": False, "reasoning_effort": "low", "date_string": "1 May"}
    assert render(template, [ASK], template_kwargs=others).startswith("calm")


@pytest.mark.parametrize("key", ["inputSchema", "input_schema"])
async def test_a_schema_under_mcps_or_anthropics_key_is_shown_and_enforced(engine, key):
    tools = [{"name": "read", key: PATH, "annotations": {"readOnlyHint": True}}]
    reply = await engine.generate([ASK], tools=tools, tool_choice="required", max_tokens=99, seed=0)
    assert reply.tool_calls[0].arguments["path"] in ("a.py", "b.py")
    assert f'"parameters": {json.dumps(PATH)}' in await engine.detokenize(reply.prompt_token_ids)


@pytest.mark.parametrize(
    ("tool", "named"),
    [
        ({"name": "read", "args_schema": PATH}, "args_schema"),
        ({"name": "read", "args_schema": Address}, "args_schema"),
        ({"name": "read", "paramaters": json.dumps(PATH)}, "paramaters"),
        ({"name": "read", **PATH}, "properties"),
        ({"function": {"name": "read"}, "schema": PATH}, "'schema'"),
        ({"name": "read", "parameters": PATH, "inputSchema": {"type": "object"}}, "parameters and inputSchema"),
    ],
)
def test_a_schema_under_an_unknown_key_is_refused_by_name(render, tool, named):
    with pytest.raises(InvalidRequest, match=named):
        render(PLAIN, [ASK], [tool])


@pytest.mark.parametrize("name", [ONE_SYSTEM, NINE])
async def test_a_reply_that_was_cut_at_any_token_can_be_sent_back(tiny, name):
    reply = '<think>Hm</think>So.<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    tools, kinds = [{"name": "f"}], set()
    async with AsyncEngine(tiny, chat_template=TEMPLATES[name], reply_format="hermes", speculation="off") as engine:
        for count in range(1, len(await engine.tokenize(reply)) + 2):
            said = await scripted(engine, reply, [ASK], tools=tools, max_tokens=count)
            results = [say("tool", "Done.", tool_call_id=call.id) for call in said.tool_calls]
            text = await engine.detokenize(await engine.tokenize([ASK, said.message, *results, ASK], tools=tools))
            assert said.text in text and text.count("Go.") == 2 and text.count("Done.") == len(results)
            kinds.add((bool(said.text), bool(results)))
    assert kinds == {(False, False), (True, False), (True, True)}
