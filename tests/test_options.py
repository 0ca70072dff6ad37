"""What each option affects is declared on its field, and the rest is derived from that."""

import pytest

from headrace import SamplingParams
from headrace.params import EMBEDDING_OPTIONS, FREE_FORM_OPTIONS, NEUTRAL_VALUES, constraints_in, is_slow_to_prepare
from headrace.sdk.cli.arguments import given, make_parser
from headrace.validation import Options


def test_an_option_cannot_be_added_without_saying_what_it_affects():
    with pytest.raises(TypeError, match=r"Declare Later\.typical_p"):

        class Later(Options):
            typical_p: float = 1.0

    class AnApplications(SamplingParams):
        note: str = ""

    assert AnApplications(note="a").note == "a"


def test_the_groups_of_options_come_from_the_declarations():
    assert {"truncate", "priority", "timeout", "cache_salt", "adapter"} == EMBEDDING_OPTIONS
    assert FREE_FORM_OPTIONS == ["schema", "tools", "tool_choice", "template_kwargs"]
    assert NEUTRAL_VALUES == {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    for name, value in {"schema": {}, "regex": "", "choices": ["a"], "grammar": "a"}.items():
        params = SamplingParams(**{name: value})
        assert constraints_in(params) == [name] and is_slow_to_prepare(params)
    assert is_slow_to_prepare(SamplingParams(bad_words="a"))
    assert not is_slow_to_prepare(SamplingParams(tools=[], bad_words=None, stop="a"))


def test_a_flags_form_follows_its_options_type(tmp_path):
    (tmp_path / "grammar").write_text('start: "a"')
    flags = {
        "--grammar": str(tmp_path / "grammar"),
        "--tools": '[{"name": "f"}]',
        "--tool-choice": "f",
        "--template-kwargs": '{"a": 1}',
        "--bad-words": "b",
    }
    words = [word for pair in flags.items() for word in pair]
    assert given(make_parser().parse_args(["generate", "m", "p", *words, "--no-truncate"]), SamplingParams) == {
        "grammar": 'start: "a"',
        "tools": [{"name": "f"}],
        "tool_choice": "f",
        "template_kwargs": {"a": 1},
        "bad_words": ["b"],
        "truncate": False,
    }


@pytest.mark.parametrize(("command", "flag"), [("chat", "--parallel-tool-calls"), ("bench", "--ignore-eos")])
def test_a_command_lacks_the_flags_that_it_cannot_honour(command, flag, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([command, "m", flag])
    assert f"unrecognized arguments: {flag}" in capsys.readouterr().err
