"""Runs each page's Python, top to bottom, with small models in place of those that it names."""

import ast
import inspect
import shutil
from pathlib import Path
from typing import Literal

import fastapi
import lm_eval
import pandas
import prometheus_client
import pytest
from lm_eval.tasks import TaskManager
from pydantic import BaseModel

import headrace
from tests.checkpoints import SMOL, oracle
from tests.models.adapters import save_adapter
from tests.support import python_snippets, save_eval_tasks

ROOT = Path(__file__).parents[1]
CHAT = [{"role": "user", "content": "Two teas, please."}]


def snippets(page):
    # examples/ray_data.py is the one left out, whole.
    return [code for code in python_snippets(page) if "ray.data" not in code]


PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if snippets(page)]


def local_task(folder):
    task = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"}
    save_eval_tasks(folder, [{"text": "The dog runs"}], {"local": task})
    return TaskManager(include_path=str(folder), include_defaults=False)


@pytest.mark.hub
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
async def test_a_pages_snippets_run(page, tiny, seeing, tmp_path, monkeypatch):
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    adapter = repr(str(save_adapter(tiny, tmp_path / "adapter")))
    gguf = shutil.copy(ROOT / "tests/models/converted/qwen2.gguf", tmp_path / "qwen3-8b-Q4_K_M.gguf")
    stand_ins = {
        '"adapters/sql"': adapter,
        '"owner/legal-lora"': adapter,
        '"models/qwen3-8b-Q4_K_M.gguf"': repr(str(gguf)),
        '"owner/repository:Q4_K_M"': repr(f"{tmp_path}:Q4_K_M"),
        '"owner/repository"': repr(str(tmp_path)),
        '"samples.parquet"': repr(str(tmp_path / "samples.parquet")),
        '"receipt.jpg"': repr(str(ROOT / "docs/performance.png")),
        'AsyncEngine("HuggingFaceTB/SmolVLM-256M-Instruct")': f"AsyncEngine({str(seeing('idefics3'))!r})",
        '["hellaswag"]': '["local"], task_manager=tasks, bootstrap_iters=0',
    }
    model = tiny if page.name == "training.md" else SMOL
    given = {
        "headrace": headrace,
        "AsyncEngine": headrace.AsyncEngine,
        "model": model,
        "base": tiny,
        "BaseModel": BaseModel,
        "Literal": Literal,
        "lm_eval": lm_eval,
        "prometheus_client": prometheus_client,
        "messages": CHAT,
        "chat": [*CHAT],
        "prompt": "The dog",
        "prompts": ["One,", "Two,"],
        "query": "tea",
        "documents": ["Green tea", "A river"],
        "save": print,
        "train_on": len,
        "frame": pandas.DataFrame({"key": [1], "text": ["It rained."]}),
        "app": fastapi.FastAPI(),
        "key": "k",
        "policy": oracle(tiny),
        "tasks": local_task(tmp_path),
    }
    async with headrace.AsyncEngine(model, max_context=400) as engine:
        for code in snippets(page):
            for name, stand_in in stand_ins.items():
                code = code.replace(name, stand_in)
            given["engine"] = engine
            program = compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(running := eval(program, given)):
                await running
