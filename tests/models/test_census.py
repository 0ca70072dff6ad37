"""A quick part of `scripts/census`."""

import pytest
import torch

from headrace.models.architectures import FAMILIES
from headrace.models.wrappers import WRAPPERS
from tests import census
from tests.checkpoints import save_random_model, variant
from tests.models.test_hybrids import scored
from tests.small_configs import small_config
from tests.support import bits

EXPECTED = {
    census.OURS: ["mistral3", "qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "gemma4", "llava", "lfm3_vl", "kimi_k25"],
    census.BATCHED: ["cohere2", "phi"],
    census.LAST_RESORT: ["mistral4", "mistral_large4", "step3p7", "llama4", "jamba", "blenderbot"],
}


@pytest.mark.parametrize(("model_type", "path"), [(name, path) for path in EXPECTED for name in EXPECTED[path]])
def test_a_type_takes_its_path_and_matches_transformers(model_type, path):
    assert census.examine(model_type) == (path, "")


def test_every_wrapper_names_a_family():
    assert set(WRAPPERS.values()) <= FAMILIES.keys()


async def test_qwen3_vl_experts_may_be_stacked_either_way_up(tmp_path):
    def turn(weights):
        stacked = [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
        assert stacked
        weights.update({name: torch.transpose(weights[name], 1, 2) for name in stacked})

    model = save_random_model(small_config("qwen3_vl_moe"), tmp_path / "one way")
    assert bits([await scored(variant(model, tmp_path / "the other", turn))]) == bits([await scored(model)])


async def test_qwen2_5_vl_may_have_its_text_settings_at_the_top_as_published(tmp_path):
    config = small_config("qwen2_5_vl")
    model = save_random_model(config, tmp_path / "nested")
    flat = config.text_config.to_dict() | {"model_type": "qwen2_5_vl", "text_config": ..., "rope_parameters": ...}
    flat |= {"rope_theta": 1e4, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    assert bits([await scored(variant(model, tmp_path / "flat", **flat))]) == bits([await scored(model)])
