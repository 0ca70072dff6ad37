"""The whole engine, with Triton's real compiler and launcher, against a driver that checks the rules of a GPU."""

import subprocess
import sys

import pytest
import torch

from tests import checkpoints
from tests.models.adapters import save_adapter
from tests.models.draft_heads import save_with_head
from tests.models.hybrids import save_hybrid
from tests.models.vision import save_vision_model
from tests.standin import libcuda, process
from tests.support import with_triton

pytest.importorskip("triton")
pytestmark = [pytest.mark.standin, pytest.mark.skipif(torch.cuda.is_available(), reason="stands in for a GPU")]
ON_SM_90 = [
    "batch_invariance",
    "cache_growth",
    "swap",
    "swap hybrid",
    "swap experts disk float32",
    "a_step_fails_while_blocks_are_swapped",
    "closing_in_the_middle_of_a_swap",
    "sleep_and_wake",
    "weight_updates",
    "adapters",
    "draft_model",
    "images qwen3_vl",
    "images gemma3",
    "vendors_matmul",
    "offload",
    "offload dense refused",
    "offloaded_embeddings_keep_graphs",
    "two_engines",
    "draft_head",
    "logits_and_states_on_the_host",
    "a_capture_is_spoiled_by_another_thread",
    "captures_are_refused StreamBeginCapture",
    "captures_are_refused GraphInstantiateWithFlags 4",
    "modules_are_refused all",
    "modules_are_refused attention",
    "python_has_no_headers",
    "triton_does_not_import",
    "a_feature_is_faulty tall_dots tall_tiles",
    "a_feature_is_faulty wide_dots tuned_tiles",
    "a_feature_is_faulty unloadable_tiles tuned_tiles",
    "a_feature_is_faulty assembly inline_assembly",
    "a_feature_is_faulty dependent_launch dependent_launch",
    "a_feature_is_faulty pinned_reads pinned_reads",
    "a_feature_is_faulty graphs graphs",
    "the_self_test_is_remembered_by_device_driver_and_version",
    "the_doctor_tests_again",
    "the_rules_catch_faults",
]
CASES = [(scenario, 90, "newest") for scenario in ON_SM_90] + [
    ("batch_invariance float16 int8", 90, "oldest"),
    ("draft_model", 90, "oldest"),
    ("batch_invariance bfloat16", 86, "newest"),
    ("batch_invariance", 75, "oldest"),
    ("batch_invariance", 120, "newest"),
]


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def made(name):
        (folder / name).mkdir()
        return folder / name

    # A depth of 96 is one step of some matmul tiles and two of others, and the biases are added after it.
    sizes = {"hidden_size": 96, "head_dim": 32, "attention_bias": True}
    dense = checkpoints.save_random("llama", made("dense"), **sizes)
    checkpoints.variant(dense, made("other"), lambda weights: [each.mul_(0.8) for each in weights.values()])
    checkpoints.save_random("mixtral", made("experts"), num_local_experts=4, hidden_size=96, head_dim=32)
    save_hybrid("qwen3_5_text", made("hybrids")).rename(folder / "hybrid")
    for name in ("qwen3_vl", "gemma3"):
        save_vision_model(name, made(name))
    save_with_head("qwen4_moe", folder)
    save_adapter(dense, folder / "adapter")
    return folder


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("scenario", "capability", "triton"), CASES)
def test_on_the_stand_in(scenario, capability, triton, models, tmp_path):
    libcuda.build(tmp_path)
    # Under this name the tiles are not timed, so fewer are compiled.
    environment = with_triton(triton, process.environment(tmp_path, capability, "Stand-in H100"))
    command = [sys.executable, "-m", "tests.standin.scenarios", models, *scenario.split()]
    result = subprocess.run(command, env=environment, cwd=process.ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
