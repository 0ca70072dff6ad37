"""What editors and type checkers see, through the files that an install would have."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from headrace import EngineConfig, SamplingParams
from headrace.keywords import EngineOptions, SamplingOptions

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("model", "keywords"), [(EngineConfig, EngineOptions), (SamplingParams, SamplingOptions)])
def test_the_keywords_are_the_options(model, keywords):
    assert keywords.__annotations__.keys() == model.model_fields.keys()


@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_the_examples_check_and_misspellings_do_not(checker, tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "installed/headrace", ignore=shutil.ignore_patterns("*.so", "csrc"))
    shutil.copytree(ROOT / "examples", tmp_path / "app")
    shutil.copy(ROOT / "tests/typed_calls.py", tmp_path / "app")
    settings = {"extraPaths": ["../installed"], "reportUnnecessaryTypeIgnoreComment": "error"}
    (tmp_path / "app/pyrightconfig.json").write_text(json.dumps(settings))
    # Reading these takes mypy minutes, and no signature of ours has their types. pyright does read them.
    (tmp_path / "app/mypy.ini").write_text("[mypy]\n[mypy-transformers.*,triton.*]\nfollow_imports = skip\n")
    flags = {
        "mypy": ["--warn-unused-ignores", "--cache-dir", ROOT / ".mypy_cache/examples", "."],
        "pyright": ["--pythonpath", sys.executable],
    }
    environment = {"PYTHONPATH": str(tmp_path / "installed"), "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    result = subprocess.run(
        [sys.executable, "-m", checker, *flags[checker]],
        cwd=tmp_path / "app",
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
