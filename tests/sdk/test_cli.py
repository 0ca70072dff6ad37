import io
import json
import sys

import pytest

import headrace
from headrace.sdk.cli import main
from headrace.sdk.cli.arguments import make_parser


def run(capsys, *arguments):
    main(list(map(str, arguments)))
    return capsys.readouterr().out


def test_generate_takes_sampling_and_engine_options(tiny, capsys):
    with headrace.Engine(tiny) as engine:
        expected = engine.generate(
            "The", max_tokens=9, seed=3, top_p=0.8, ignore_eos=True, stop=["zz", "qq"], logit_bias={7: 2}
        )
    flags = [
        "--max-tokens",
        9,
        "--seed",
        3,
        "--top-p",
        0.8,
        "--ignore-eos",
        "--stop",
        "zz",
        "--stop",
        "qq",
        "--logit-bias",
        '{"7": 2}',
    ]
    assert (
        run(capsys, "generate", tiny, "The", *flags, "--kv-cache-tokens", 64, "--no-prefix-cache")
        == expected.text + "\n"
    )
    assert json.loads(run(capsys, "generate", tiny, "The", *flags, "--json"))["token_ids"] == expected.token_ids


def test_generate_with_a_system_message_is_a_chat(tiny, capsys):
    with headrace.Engine(tiny) as engine:
        expected = engine.tokenize([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    reply = json.loads(run(capsys, "generate", tiny, "Hi", "--system", "Be brief.", "--max-tokens", 1, "--json"))
    assert reply["prompt_token_ids"] == expected


def test_output_cannot_control_a_terminal(tiny, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run(capsys, "generate", tiny, "The", "--choices", "\x1b[2J") == "\\x1b[2J\n"


def test_plan_prints_the_same_plan(tiny, capsys):
    expected, flags = (
        headrace.plan(tiny, device="cuda", memory_limit="2GiB"),
        ["--device", "cuda", "--memory-limit", "2GiB"],
    )
    assert json.loads(run(capsys, "plan", tiny, *flags, "--json")) == expected.to_dict()
    assert run(capsys, "plan", tiny, *flags) == f"{expected}\n"


def test_bench_runs_a_mix_or_a_sharegpt_file(tiny, tmp_path, capsys):
    report = json.loads(run(capsys, "bench", tiny, "--mix", "agent", "--requests", 2, "--json"))
    assert (report["requests"], report["output_tokens"]) == (8, 320) and report["share_of_limit"] > 0
    turns = [{"from": "system", "value": "s"}, {"from": "human", "value": "xy"}, {"from": "gpt", "value": "xyx"}]
    (tmp_path / "share.json").write_text(
        json.dumps([{"conversations": turns}, {"conversations": []}]), encoding="utf-16"
    )
    assert "1 requests, 2 tokens in and 3 out" in run(capsys, "bench", tiny, "--dataset", tmp_path / "share.json")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["generate", "./nowhere", "x"], 1, "no folder"),
        (["generate", "m", "x", "--top-p", "2"], 2, "top_p"),
        (["batch", "m", "none.csv", "-o", "out"], 2, "none.csv"),
        (["batch", "m", "none.csv"], 2, "with -o"),
        (["merge", "none.csv", "-o", "out"], 2, "none.csv is missing"),
    ],
)
def test_a_mistake_is_one_line_and_an_exit_status(capsys, arguments, status, message):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert ending.value.code == status and message in line


def test_chat_keeps_its_turns_until_it_is_cleared(tiny, capsys, monkeypatch):
    chat, expected = [{"role": "system", "content": "Be brief"}], []
    with headrace.Engine(tiny) as engine:
        for text in ("The dog", "A fox"):
            chat.append({"role": "user", "content": text})
            chat.append(engine.generate(chat, temperature=0, regex="[a-z]{9}").message)
            expected.append(chat[-1]["content"])
    monkeypatch.setattr(sys, "stdin", io.StringIO("The dog\n\nA fox\n/clear\nThe dog\n/exit\nUnread\n"))
    shown = run(capsys, "chat", tiny, "--system", "Be brief", "--temperature", 0, "--regex", "[a-z]{9}")
    assert shown.splitlines() == [*expected, expected[0]]


@pytest.mark.parametrize("command", ["generate", "chat", "serve", "plan", "batch", "bench", "doctor"])
def test_every_option_has_help(command):
    (commands,) = (action for action in make_parser()._actions if action.choices)
    parser = commands.choices[command]
    assert [action.dest for action in parser._actions if not action.help] == []
    assert "may use on each device. Default: set from free memory." in " ".join(parser.format_help().split())
