import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import SMOL
from tests.models.test_vision import sign, smol_vlm
from tests.support import python_snippets, run_python

ROOT = Path(__file__).parents[1]


def example(name, model, python=sys.executable, more=(), **options):
    result = subprocess.run(
        [python, ROOT / "examples" / name, model, *more], capture_output=True, text=True, timeout=280, **options
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_many_prompts(tiny):
    assert re.search(r"300 answers, [\d,]+ tokens/s, [1-9]\d* preemptions", example("many_prompts.py", tiny))


def test_producer_and_consumer(tiny):
    assert example("producer_consumer.py", tiny).count("Follow-up to") == 3


@pytest.mark.hub
def test_typed_extraction():
    assert example("typed_extraction.py", SMOL).count("Order(") == 2


@pytest.mark.hub
def test_picture_fields(tmp_path):
    (model := tmp_path / "model").mkdir()
    sign("red", "HOTEL").save(tmp_path / "sign.JPG")
    (tmp_path / "broken.png").write_bytes(b"")
    lines = example("picture_fields.py", tmp_path, more=[smol_vlm(model, 512)]).splitlines()
    assert re.fullmatch(
        r"broken.png InvalidRequest.*\nsign.JPG Picture\(main_color='\w+', text=.*", "\n".join(sorted(lines))
    )


@pytest.mark.hub
def test_agent_loop():
    assert re.search(r"forecast\(city='\w+'\) -> .*\n.+", example("agent_loop.py", SMOL))


@pytest.mark.hub
def test_retrieval_agent():
    found, answer = example("retrieval_agent.py", "").split("\n", 1)
    assert found.endswith("on Saturdays, from 10 to 4.") and "Saturday" in answer


@pytest.mark.hub
def test_the_reward_rises():
    printed = example("reinforce.py", "6")
    first, *_, last = map(float, re.findall(r"reward (\S+)", printed))
    assert last > first + 0.1
    assert max(map(float, re.findall(r"within (\S+)", printed))) < 1e-3


@pytest.mark.hub
def test_the_readmes_programs_run():
    programs = python_snippets(ROOT / "README.md")
    assert programs
    for program in programs:
        result = run_python(program)
        assert result.returncode == 0 and result.stdout, result.stderr


@pytest.fixture
def quiet_ray(monkeypatch, tmp_path):
    # Without a cluster config in its home, Ray asks cloud metadata services where it runs, even with stats off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # a one-machine cluster, on loopback


def test_ray_data(tiny, quiet_ray):
    assert example("ray_data.py", tiny).count("Question ") == 20


def test_ray_serve(tiny, quiet_ray):
    assert example("ray_serve.py", tiny).count("Question ") == 4


def test_each_row_comes_out_once_when_a_ray_actor_is_killed(tiny, tmp_path, quiet_ray):
    script = """
        import json, os, signal, sys, ray, headrace
        model, folder = sys.argv[1:]
        schema = {"type": "object", "properties": {"word": {"type": "string", "maxLength": 6}}, "required": ["word"]}
        schema["additionalProperties"] = False
        options = {"template": "Row {text}", "id_column": "id", "n": 2, "seed": 1, "max_tokens": 40, "schema": schema}
        options |= {"token_ids": True, "logprobs": True, "keep_columns": False}
        table = [{"id": n, "text": None if n // 8 == 2 or n == 50 else f"row {n}"} for n in range(80)]

        class Mortal(headrace.RayGenerator):
            async def __call__(self, batch):
                answered = await super().__call__(batch)
                if 40 in batch["id"] and not os.path.exists(f"{folder}/killed"):
                    open(f"{folder}/killed", "w").close()
                    os.kill(os.getpid(), signal.SIGKILL)
                return answered

        ray.init(num_cpus=4, include_dashboard=False, object_store_memory=10**8)
        answers = ray.data.from_items(table, override_num_blocks=10).map_batches(
            Mortal, fn_constructor_args=(model,), fn_constructor_kwargs=options | {"threads": 1},
            batch_size=8, compute=ray.data.ActorPoolStrategy(size=2), max_concurrency=2,
        ).materialize()
        rows = answers.repartition(1).take_all()  # which needs the types of all the blocks to agree
        ray.shutdown()
        with headrace.Engine(model, threads=1) as engine:
            engine.run_batch(table, f"{folder}/out.jsonl", **options)
        found = {(row["id"], row["sample"]): (row["generated_text"], row["parsed"], bool(row["error"])) for row in rows}
        whole = map(json.loads, open(f"{folder}/out.jsonl"))
        expected = {(row["id"], row["sample"]): (row["text"], row.get("parsed"), bool(row["error"])) for row in whole}
        assert len(rows) == 160 and found == expected and len({each[0] for each in found.values()}) > 100
    """
    result = run_python(script, tiny, tmp_path)
    assert result.returncode == 0 and (tmp_path / "killed").exists(), result.stderr[-3000:]


@pytest.mark.packaging
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git", "source"])
def test_it_installs_into_a_clean_environment(tiny, tmp_path, source):
    def call(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, **options).stdout

    python, target = tmp_path / "env/bin/python", f"git+{ROOT.as_uri()}"
    call(sys.executable, "-m", "venv", "env")
    if source == "wheel":
        call(ROOT / "scripts/wheel")
        (target,) = ROOT.glob("dist/headrace-*-py3-none-manylinux*.whl")
    compilers = {} if source == "git" else {"CC": "false", "CXX": "false"}
    call(python, "-m", "pip", "install", "--no-cache-dir", "torch==2.13.0", target, env=os.environ | compilers)
    plan = json.loads(call(tmp_path / "env/bin/headrace", "plan", tiny, "--device", "cpu", "--json"))
    assert plan["backend"] == ("reference" if source == "source" else "native")
    assert "300 answers" in example("many_prompts.py", tiny, python, cwd=tmp_path)
