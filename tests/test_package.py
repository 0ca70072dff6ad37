import ast
import inspect
import json
import pickle
from pathlib import Path

import pytest

import headrace
from headrace import AsyncEngine, Engine, InvalidConfig
from headrace.kernels.native import library
from tests.support import run_python

ROOT = Path(__file__).parents[1]
LAYERS = ["sdk", "engine", "models", "kernels"]


def test_importing_and_validating_leave_torch_alone():
    result = run_python("import sys, headrace; headrace.AsyncEngine('a/b', threads=2); print('torch' in sys.modules)")
    assert result.stdout == "False\n"


def test_the_native_kernels_were_built():
    assert "portable" in library.usable_variants()


def test_imports_point_only_down_the_layers():
    def layer(parts):
        return LAYERS.index(parts[0]) if parts and parts[0] in LAYERS else len(LAYERS)

    for path in (ROOT / "src").rglob("*.py"):
        package = path.relative_to(ROOT / "src").parts[:-1]
        if not package and path.name.startswith("__"):
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = (*package[: len(package) - node.level + 1], *(node.module or "").split("."))
                assert layer(target) >= layer(package), f"{path} imports {target}"


@pytest.mark.parametrize("name", [name for name in headrace.__all__ if name in vars(headrace.errors)])
def test_errors_pickle_with_their_cause(name):
    error = getattr(headrace, name)("what happened")
    error.__cause__ = KeyError("why")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), repr(copy.__cause__)) == (type(error), "what happened", "KeyError('why')")


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"memory_limt": 1}, "did you mean memory_limit"),
        ({"max_model_len": 1}, "did you mean max_context"),
        ({"memory_limit": "lots"}, "6GiB"),
        ({"device": "gpu"}, "cuda:1"),
        ({"max_running": 0}, "max_running=0"),
        ({"max_context": 600, "kv_cache_tokens": 512}, "lower max_context to 512"),
    ],
)
def test_a_wrong_engine_option_says_what_to_write(options, hint):
    with pytest.raises(InvalidConfig, match=hint):
        AsyncEngine("a/b", **options)


def test_the_blocking_engine_has_the_same_methods():
    def public(kind):
        return {name for name, _ in inspect.getmembers(kind) if not name.startswith("_")}

    assert public(AsyncEngine) - {"aclose"} == public(Engine) - {"close"}


async def test_results_become_json_and_pickle(engine):
    request = headrace.Request("The", id=7, metadata=object())
    completion = await engine.generate(request, max_tokens=3, top_logprobs=2, logit_bias={5: 1})
    assert json.loads(json.dumps(completion.to_dict()))["token_ids"] == completion.token_ids
    assert pickle.loads(pickle.dumps(completion)).params == completion.params
    assert json.loads(json.dumps(engine.plan.to_dict()))["backend"] == "native"


def test_the_reference_names_every_export_and_option():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [*headrace.__all__, *headrace.EngineConfig.model_fields, *headrace.SamplingParams.model_fields]
    assert [name for name in names if f"`{name}" not in reference] == []
