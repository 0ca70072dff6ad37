import ast
import graphlib
import inspect
import json
import pickle
import re
from pathlib import Path

import pytest

import headrace
from headrace import AsyncEngine, Engine, InvalidConfig
from headrace.kernels.native import library
from headrace.validation import declarations
from tests.support import run_python

ROOT = Path(__file__).parents[1]
# From the top down. Each may import only those after it.
ENGINE_PACKAGES = [
    "runtime",
    "prompts",
    "images",
    "speculation",
    "jobs",
    "requests",
    "weights",
    "devices",
    "scheduling",
]
LAYERS = ["sdk", *(f"engine.{package}" for package in ENGINE_PACKAGES), "models", "kernels"]


def test_importing_and_validating_leave_torch_alone():
    result = run_python("import sys, headrace; headrace.AsyncEngine('a/b', threads=2); print('torch' in sys.modules)")
    assert result.stdout == "False\n"


def test_the_native_kernels_were_built():
    assert "portable" in library.usable_variants()


def modules():
    """Each source file's dotted name and syntax tree."""
    for path in sorted((ROOT / "src").rglob("*.py")):
        yield path.relative_to(ROOT / "src").with_suffix("").parts, ast.parse(path.read_text())


def imports():
    """What each module imports from the package, wherever in the file."""
    names = {name for name, _ in modules()}
    graph = {}
    for name, tree in modules():
        graph[name] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                assert node.level or not node.module.startswith("headrace"), f"{name} has an absolute import"
            if isinstance(node, ast.ImportFrom) and node.level:
                base = (*name[: -node.level], *(node.module.split(".") if node.module else ()))
                for alias in node.names:
                    candidates = ((*base, alias.name), base, (*base, "__init__"))
                    graph[name].add(next(each for each in candidates if each in names))
    return graph


def test_imports_point_only_down_the_layers():
    def level(name):
        places = [index for index, each in enumerate(LAYERS) if name[: each.count(".") + 1] == tuple(each.split("."))]
        assert places or len(name) == 1, f"{name} is in no layer"
        return places[0] if places else len(LAYERS)

    for name, imported in imports().items():
        if name not in (("__init__",), ("__main__",), ("testing",), ("engine", "__init__")):
            assert all(level(target) >= level(name) for target in imported), f"{name} imports upward: {imported}"


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter(imports()).prepare()


def test_nothing_reaches_into_another_classes_private_names():
    """Other libraries' names don't count: a NamedTuple's `_replace` is public, and torch leaves no other way."""
    trees = dict(modules())
    ours, reaches = set(), []
    for name, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                ours.add(node.name)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                ours.add(node.target.id)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls", "super()"):
                ours.add(node.attr)
            elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                reaches.append((name, node.attr))
    assert [reach for reach in reaches if reach[1] in ours - {"_fields"}] == []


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


def test_the_reference_names_every_export_and_describes_options_as_the_help_does():
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in headrace.__all__ if f"`{name}" not in reference] == []
    options = declarations(headrace.EngineConfig) | declarations(headrace.SamplingParams)
    rows = [f"| `{name}` | {each.meaning} | {each.shown_default} |" for name, each in options.items()]
    assert [row for row in rows if row not in reference] == []


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"
