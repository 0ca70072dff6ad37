"""What each option affects is declared on its field, and the rest is derived from that."""

import pytest

from headrace import EngineConfig, HeadraceError, InvalidConfig, SamplingParams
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
    assert {"truncate", "priority", "timeout", "cache_salt", "tenant", "adapter"} == EMBEDDING_OPTIONS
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


@pytest.mark.parametrize(
    ("options", "wrong", "right"),
    [
        (SamplingParams, "max_completion_tokens", "max_tokens"),
        (SamplingParams, "stop_token_id", "stop_token_ids"),
        (SamplingParams, "stop_sequences", "stop"),
        (SamplingParams, "random_seed", "seed"),
        (EngineConfig, "torch_dtype", "dtype"),
        (EngineConfig, "device_map", "device"),
        (EngineConfig, "num_threads", "threads"),
        (EngineConfig, "kv_cache_dtype", "kv_dtype"),
    ],
)
def test_an_unknown_option_is_answered_with_the_one_that_means_the_same(options, wrong, right):
    with pytest.raises(HeadraceError, match=rf"did you mean {right}\?"):
        options(**{wrong: 1})


@pytest.mark.parametrize(
    ("command", "wrong", "right"),
    [
        ("chat", "--max-model-len", "--max-context"),
        ("chat", "--temprature", "--temperature"),
        ("serve", "--tensor-parallel-size=2", "--tensor-parallel"),
        ("serve", "--api_key", "--api-key"),
    ],
)
def test_an_unknown_flag_is_answered_with_the_nearest(command, wrong, right, capsys):
    with pytest.raises(SystemExit):
        make_parser().parse_args([command, "m", wrong, "1"])
    assert f"did you mean {right}?" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["swap_space", "memory_limit", "host_memory_limit"])
@pytest.mark.parametrize("size", [4, "4", 4.0])
def test_a_size_that_was_meant_in_gibibytes_is_refused(name, size):
    with pytest.raises(InvalidConfig, match='"4GiB"'):
        EngineConfig(**{name: size})
