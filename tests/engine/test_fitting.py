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
OPENS = "opens reasoning, and cuts it from replies"
ONE_TURN = "keeps calls and results in one turn, which text ends"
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


def test_a_late_result_joins_its_call_unless_the_template_shows_whose_it_is(render):
    given = [ASK, calls("a"), ASK, calls("b"), result("a", "RES")]
    moved = [ASK, calls("a"), result("a", "RES"), ASK, calls("b"), result("b", "(no result)")]
    assert render(PLAIN, given) == render(PLAIN, moved)
    with_ids = TEMPLATES[PLAIN].replace("c.function | tojson", "c | tojson").replace("m.role }}", "m.tool_call_id }}")
    assert render(with_ids, given).endswith(
        "</tool_call><|im_end|><|im_start|>id of a\nRES<|im_end|><|im_start|>assistant\n"
    )


@pytest.mark.parametrize("between", [[], [ASK, calls("b")]])
def test_a_result_that_the_template_drops_or_refuses_after_a_reply_joins_its_call(render, between):
    forgets = TEMPLATES[ONE_CALL].replace(
        "[{{ m.role }}]", "{% if m.role == 'assistant' %}{% set ns.name = '' %}{% endif %}"
    )
    reply, answer = say("assistant", "Wait."), result("a", "RES")
    for name in (forgets, ONE_TURN):
        text = render(name, [ASK, calls("a"), *between, reply, answer])
        assert text == render(name, [ASK, calls("a"), answer, *between, reply]) and text.index("RES") < text.index(
            "Wait."
        )


@pytest.mark.parametrize("said", [[calls("a", content="So.")], [say("assistant", "So."), calls("a")]])
def test_text_that_would_end_the_models_turn_goes_before_its_call(render, said):
    call = '<tool_call>{"name": "a", "arguments": {}}</tool_call>'
    assert render(ONE_TURN, [ASK, *said, result("a", "1")]).endswith(f"<|im_start|>assistant\nSo.{call}<result>1")


def test_an_empty_turn_is_added_if_only_the_users_message_opens_the_models(render):
    chat, closed = [ASK, say("assistant", "Yes.")], "Yes.<|im_end|>"
    assert render(ONE_TURN, chat).endswith(closed + "<|im_start|>user\n<|im_end|><|im_start|>assistant\n")
    assert render(ONE_TURN, chat, template_kwargs={"add_generation_prompt": False}).endswith(closed)


@pytest.mark.parametrize(
    "call",
    [
        {"name": "a", "args": {"x": 1}, "id": "1", "type": "tool_call"},
        {"type": "tool_use", "name": "a", "input": {"x": 1}},
        {"function": {"name": "a", "parameters": '{"x": 1}', "arguments": "{}"}},
        {"function": {"name": "a"}, "arguments": {"x": 1}},
    ],
)
def test_a_calls_arguments_are_read_under_other_libraries_keys(render, call):
    assert '{"name": "a", "arguments": {"x": 1}}' in render(PLAIN, [ASK, say("assistant", "", tool_calls=[call])])


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tool_calls": [{"name": "a", "kwargs": {"x": 1}}]}, "'kwargs'"),
        ({"tool_calls": [{"function": {"name": "a", "argumnets": '{"x": 1}'}}]}, "'argumnets'"),
        ({"tool_calls": [{"name": "a", "args": {"x": 1}, "input": {"x": 2}}]}, "args and input"),
        ({"toolCalls": [{"name": "a"}]}, "'toolCalls'"),
    ],
)
def test_calls_and_arguments_under_an_unknown_key_are_refused_by_name(render, fields, named):
    with pytest.raises(InvalidRequest, match=named):
        render(PLAIN, [ASK, say("assistant", "", **fields)])


@pytest.mark.parametrize("name", [PLAIN, ONE_CALL, NINE])
def test_continuing_is_refused_where_it_would_drop_the_last_messages_calls(render, name):
    with pytest.raises(InvalidRequest, match=r"continue_final_message.*tool_calls.*results"):
        render(name, [ASK, calls("a", content="So")], continue_final_message=True)


def test_a_message_is_continued_after_its_calls_if_the_template_writes_those_first(render):
    text = render(ONE_TURN, [ASK, calls("a", content="So")], continue_final_message=True)
    assert text.endswith('assistant\n<tool_call>{"name": "a", "arguments": {}}</tool_call>So')


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
@pytest.mark.parametrize(
    ("begun", "ending"),
    [
        ({"content": "", "reasoning_content": "Look"}, "<think>\nLook"),
        ({"content": "<think>Look"}, "<think>Look"),
        ({"content": "\n", "reasoning_content": "Look"}, "<think>\nLook</think>\n"),
        ({"content": "So", "reasoning_content": "Look"}, "<think>\nLook</think>So"),
    ],
)
def test_reasoning_is_continued_as_the_template_writes_it(render, field, begun, ending):
    shown = f"{{{{ '<think>\n' + m.{field} + '</think>' if m.{field} }}}}{{{{ m.content }}}}"
    template = TEMPLATES[PLAIN].replace("{{ m.content }}", shown)
    assert render(template, [ASK, say("assistant", **begun)], continue_final_message=True).endswith(
        "assistant\n" + ending
    )


@pytest.mark.parametrize(
    ("content", "if_opened", "otherwise"),
    [
        ("Use the </think> tag.", None, None),
        ("Use `</think>`.", None, None),
        ("It ends with\n</think>", None, None),
        ("Write:\n<think>\nHm.\n</think>\nYes.", None, None),
        ("Hm.\n</think>\n\nYes.", "\n\nYes.", None),
        ('Say "yes"</think>Yes.', "Yes.", None),
        ("Hm.</think>Use the </think> tag.", "Use the </think> tag.", None),
        ("<think> Hm. </think> Use </think>.", " Use </think>.", " Use </think>."),
    ],
)
def test_only_real_reasoning_is_cut_from_a_reply(render, content, if_opened, otherwise):
    unopened = TEMPLATES[OPENS].replace("<think>\n", "")
    for template, kept in ((OPENS, if_opened), (unopened, otherwise)):
        assert f"assistant\n{kept or content}<|im_end|>" in render(template, [ASK, say("assistant", content), ASK])


def test_a_mentioned_marker_is_kept_even_if_it_is_not_a_token(render):
    template = "{# [THINK] #}{% for m in messages %}{{ m.content.split('[/THINK]')[-1] }}|{% endfor %}"
    assert render(template, [ASK, say("assistant", "[THINK]Hm[/THINK]Use [/THINK]."), ASK]) == "Go.|Use [/THINK].|Go.|"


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
