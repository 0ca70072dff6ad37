"""The lm-eval model, against lm-eval's own transformers back end."""

import shutil
from types import SimpleNamespace

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

import headrace
from tests.checkpoints import TEXT, save_tokenizer
from tests.support import save_eval_tasks, saying

WORDS = TEXT.split()
ROWS = [
    {"question": " ".join(WORDS[: 2 + 3 * n]) + " " * (n % 2), "choices": WORDS[n : n + 3], "answer": n % 3}
    for n in range(6)
]
ASKED = {"doc_to_text": "{{question}}", "doc_to_target": "answer"}
TASKS = {
    "choice": ASKED | {"output_type": "multiple_choice", "doc_to_choice": "choices"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question * 3}}"},
    "written": ASKED
    | {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    | {"generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12, "do_sample": False}},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return save_eval_tasks(tmp_path_factory.mktemp("tasks"), ROWS, TASKS)


def responses(name, tiny, tasks, **options):
    arguments = {"pretrained": str(tiny), "dtype": "float32", "max_length": 40}
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    results = lm_eval.simple_evaluate(
        name, arguments, list(TASKS), task_manager=manager, device="cpu", bootstrap_iters=0, **options
    )
    return {task: [each for row in rows for each in row["filtered_resps"]] for task, rows in results["samples"].items()}


@pytest.mark.parametrize("as_chat", [False, True])
def test_it_matches_the_transformers_back_end(tiny, tasks, as_chat):
    headrace.lm_eval_model()
    ours, theirs = (responses(name, tiny, tasks, apply_chat_template=as_chat) for name in ("headrace", "hf"))
    assert ours["written"] == theirs["written"] and any(ours["written"])
    assert ours["rolling"] == pytest.approx(theirs["rolling"], abs=1e-3)
    (scores, greedy), (their_scores, their_greedy) = zip(*ours["choice"]), zip(*theirs["choice"])
    assert scores == pytest.approx(their_scores, abs=1e-3) and greedy == their_greedy


REASONED = "<think>a\n\nb</think> Se<|im_start|>ven\n\nNext"


@pytest.mark.parametrize(
    ("reply", "until", "options", "answer"),
    [
        ("a<|endoftext|>b", ["Q:"], {}, "a"),
        ("a<|im_start|>b", ["<|im_start|>"], {}, "a"),
        (REASONED, ["\n\n"], {"think_end_token": "</think>"}, "Seven"),
        (REASONED, ["\n\n", "<|im_start|>"], {"think_end_token": "</think>"}, "Se"),
        ("a\nb<|im_start|>c\nd<|endoftext|>", ["\n"], {"think_end_token": 1}, "c"),
    ],
)
def test_generation_stops_at_the_tokenizers_end_and_at_until_after_reasoning(
    tiny, tmp_path, reply, until, options, answer
):
    save_tokenizer(shutil.copytree(tiny, tmp_path / "base"), eos_token="<|endoftext|>")  # the config names another
    with headrace.Engine(tmp_path / "base", device="cpu", speculation="off") as engine:
        model = headrace.lm_eval_model()(engine, **options)
        with saying(engine, engine.tokenize(reply + "more<|im_end|>")):
            assert model.generate_until([SimpleNamespace(args=("Q", {"until": until}))]) == [answer]
