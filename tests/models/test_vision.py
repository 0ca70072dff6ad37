import pytest

from headrace import AsyncEngine
from tests.checkpoints import BACKENDS
from tests.models import vision
from tests.models.vision import CASES, CONVERSATION, PLAIN_REPLY


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
async def test_logprobs_match_transformers_with_several_images_in_several_turns(seeing, name, backend):
    folder = seeing(name)
    async with AsyncEngine(folder, dtype="float32", **BACKENDS[backend]) as engine:
        completion = await engine.generate(CONVERSATION, prompt_logprobs=backend != "triton", **PLAIN_REPLY)
    assert vision.error_against(name, folder, CONVERSATION, completion) < 2e-4
