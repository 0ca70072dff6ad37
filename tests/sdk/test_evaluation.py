"""The lm-eval model, against lm-eval's own transformers back end."""

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

import headrace
from tests.checkpoints import TEXT
from tests.support import save_eval_tasks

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
