"""Each vision family against transformers: its prompts, its pixels and its log-probabilities."""

import json
import random
from pathlib import Path

import numpy
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont

from headrace import AsyncEngine, InvalidRequest
from headrace.models.config import ModelConfig
from headrace.models.vision.encoders import VISION_FAMILIES
from tests import checkpoints
from tests.checkpoints import BACKENDS
from tests.models import vision
from tests.models.vision import CASES, CONVERSATION, PLAIN_REPLY, ask, picture

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
async def test_logprobs_match_transformers_with_several_images_in_several_turns(seeing, name, backend):
    folder = seeing(name)
    async with AsyncEngine(folder, dtype="float32", **BACKENDS[backend]) as engine:
        completion = await engine.generate(CONVERSATION, prompt_logprobs=backend != "triton", **PLAIN_REPLY)
    assert vision.error_against(name, folder, CONVERSATION, completion) < 2e-4


@pytest.mark.parametrize(
    ("numerics", "tolerance"), [({"dtype": "bfloat16"}, 0.1), ({"quantization": "int8", "kv_dtype": "int8"}, 0.3)]
)
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4_small", "mistral3"])
async def test_narrower_numbers_stay_near(seeing, name, numerics, tolerance):
    async with AsyncEngine(seeing(name), backend="native", **numerics) as engine:
        completion = await engine.generate(CONVERSATION, **PLAIN_REPLY)
    assert 0 < vision.error_against(name, seeing(name), CONVERSATION, completion) < tolerance


async def test_only_an_image_that_attends_both_ways_has_no_prompt_logprobs(seeing):
    for name, missing in (("gemma3", 3 * 35), ("idefics3", 0)):
        async with AsyncEngine(seeing(name), max_step_tokens=20) as engine:
            completion = await engine.generate(CONVERSATION, prompt_logprobs=True, top_logprobs=2, max_tokens=1)
        ids, logprobs = completion.prompt_token_ids, completion.prompt_logprobs
        assert len(logprobs) == len(completion.prompt_top_logprobs) == len(ids)
        assert [token for token, each in zip(ids[1:], logprobs[1:]) if each is None] == [vision.IMAGE] * missing


def sizes(count):
    rng = random.Random(0)
    odd = [(1, 1), (2, 399), (399, 2), (512, 512), (513, 511), (4000, 3000), (1920, 1080), (9000, 50), (16, 16)]
    return odd + [(int(2 ** rng.uniform(3, 12)), int(2 ** rng.uniform(3, 12))) for _ in range(count)]


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3"])
async def test_prompt_ids_equal_the_processors_at_any_size(seeing, name):
    processor, compared = vision.processor_of(name, seeing(name)), 0
    async with AsyncEngine(seeing(name)) as engine:
        for size in sizes(25):
            messages = ask("A ", Image.new("RGB", size), " b")
            try:
                expected = vision.inputs_of(processor, messages)["input_ids"][0].tolist()
            except (ValueError, ZeroDivisionError):  # too narrow for transformers
                continue
            assert await engine.tokenize(messages) == expected, size
            compared += 1
    assert compared > 25


# With the settings of published checkpoints, and some that they could have.
PUBLISHED = [
    ("idefics3", "Idefics3", {"image_size": 364, "patch_size": 14}, {}),
    ("idefics3", "Idefics3", {"image_size": 364, "patch_size": 14}, {"do_image_splitting": False}),
    ("idefics3", "Idefics3", {"image_size": 364, "patch_size": 14}, {"size": {"longest_edge": 500}, "resample": 2}),
    ("qwen3_vl", "Qwen2VL", {}, {"patch_size": 16, "size": {"shortest_edge": 65536, "longest_edge": 2**20}}),
    ("qwen3_vl", "Qwen2VL", {}, {"patch_size": 16, "min_pixels": 2**16, "max_pixels": 2**16, "do_normalize": False}),
    ("gemma3", "Gemma3", {"image_size": 896, "patch_size": 14}, {"size": {"height": 896, "width": 896}}),
    ("gemma4", "Gemma4", {}, {"max_soft_tokens": 140}),
    ("mistral3", "Pixtral", {"patch_size": 14}, {"size": {"longest_edge": 1540}, "patch_size": 28}),
]


@pytest.mark.parametrize(("model_type", "kind", "encoder", "settings"), PUBLISHED)
def test_pixels_equal_the_processors(model_type, kind, encoder, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    configs = ({"vision_config": encoder}, {"hidden_size": 8}, json.loads(processor.to_json_string()))
    family = VISION_FAMILIES[model_type](*(ModelConfig("model", each) for each in configs))
    shift, scale = (each.read().numpy() for each in family.normalization())
    for size in [(640, 427), (37, 1901), (1700, 1200), (5, 7), (1500, 9)]:
        image = picture(*size)
        theirs = processor(image, return_tensors="np")["pixel_values"]
        patches = list(map(family.patches, family.tiles(image)))
        grids = family.layout(image.height, image.width, str).grids
        assert [len(each.pixels) for each in patches] == [rows * columns * family.merge**2 for rows, columns in grids]
        assert max(rows * columns for rows, columns in grids) <= family.most_tokens
        for number, (pixels, (rows, columns), _) in enumerate(patches):
            if model_type == "qwen3_vl":
                expected = theirs
            elif model_type == "gemma4":
                expected = 2 * theirs[0][rows * (columns.max() + 1) + columns] - 1
            else:
                tile = torch.tensor(theirs.reshape(-1, *theirs.shape[-3:])[number : number + 1])
                unfolded = torch.nn.functional.unfold(tile, family.patch_size, stride=family.patch_size)
                expected = unfolded[0].T.numpy()[rows * (columns.max() + 1) + columns]
            assert numpy.allclose((pixels + shift) * scale, expected, rtol=1e-5, atol=1e-5), size


@pytest.mark.parametrize(("side", "patches"), [(26, 26), (27, 27), (32, 32), (27, 18)])
def test_smolvlm_picks_the_position_embeddings_that_transformers_does(side, patches):
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

    encoder = {"image_size": 2 * side, "patch_size": 2, "hidden_size": 1}
    configs = ({"vision_config": encoder, "scale_factor": 1}, {}, {"max_image_size": {"longest_edge": 2 * patches}})
    family = VISION_FAMILIES["idefics3"](*(ModelConfig("model", each) for each in configs))
    module = Idefics3VisionEmbeddings(transformers.Idefics3VisionConfig(**encoder)).requires_grad_(False)
    module.patch_embedding.bias.zero_()
    module.position_embedding.weight[:, 0] = torch.arange(side**2)
    expected = module(torch.zeros(1, 3, 2 * patches, 2 * patches), torch.ones(1, patches, patches, dtype=torch.bool))
    assert family.patches(Image.new("RGB", (2 * patches,) * 2)).taps[:, 0].tolist() == expected.flatten().tolist()


def edit(file, **fields):
    def change(folder):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | fields))

    return change


def without(part):
    return {"tensors": lambda weights: [weights.pop(name) for name in list(weights) if part in name]}


@pytest.mark.parametrize(
    ("name", "changes", "then", "reason"),
    [
        ("gemma3", {}, lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        ("gemma3", {}, edit("preprocessor_config.json", do_pan_and_scan=True), "do_pan_and_scan=True"),
        ("gemma3", {}, edit("preprocessor_config.json", size={"height": 24, "width": 24}), "has size="),
        ("gemma3", {"image_token_index": 999}, None, "outside its vocabulary"),
        ("gemma3", {"image_token_index": 70}, None, "token 70 .* not a special token"),
        ("qwen3_vl", {}, edit("preprocessor_config.json", merge_size=4), "merge_size=4"),
        ("qwen3_vl", {}, edit("preprocessor_config.json", image_std=[1, 2]), "image_std"),
        ("qwen3_vl", without("visual"), None, "have no vision encoder"),
        ("qwen3_vl", without("merger.norm"), None, "lack visual.merger.norm"),
        ("mistral3", {"vision_feature_layer": -2}, None, "vision_feature_layer=-2"),
        ("mistral3", {"multimodal_projector_bias": False}, None, "linear_1.bias .* has no place"),
        ("idefics3", {"model_type": "llava"}, None, "only the text of llava models"),
    ],
)
async def test_a_model_whose_images_cannot_run_says_why_and_runs_text(seeing, tmp_path, name, changes, then, reason):
    folder = checkpoints.variant(seeing(name), tmp_path, **changes)
    if then:
        then(folder)
    async with AsyncEngine(folder) as engine:
        with pytest.raises(InvalidRequest, match=reason):
            await engine.generate(ask(picture(20, 20)))
        completion = await engine.generate("The quick brown fox", **PLAIN_REPLY)
    assert checkpoints.error_against(seeing(name), completion) < 2e-4


async def test_settings_and_tensors_are_found_as_any_version_of_transformers_saves_them(seeing, tmp_path):
    def rename(weights):
        for name in [name for name in weights if "vision_tower" in name]:
            own = name.partition("vision_tower.")[2].removeprefix("vision_model.")
            weights[("model.vision_tower." if "vision_model" in name else "vision_tower.vision_model.") + own] = (
                weights.pop(name)
            )

    folder = checkpoints.variant(seeing("gemma3"), tmp_path, rename)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    edit("processor_config.json", image_processor=settings)(folder)
    async with AsyncEngine(folder, dtype="float32") as engine:
        completion = await engine.generate(CONVERSATION, **PLAIN_REPLY)
    assert vision.error_against("gemma3", seeing("gemma3"), CONVERSATION, completion) < 2e-4


def sign(color, text):
    image = Image.new("RGB", (640, 200), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((20, 20, 180, 180), fill=color)
    draw.text((220, 70), text, fill="black", font=ImageFont.load_default(64))
    return image


def smol_vlm(folder, longest_edge):
    """The real model. With a shorter edge than its own 2048, an image makes fewer tiles."""
    for path in Path(snapshot_download(SMOL_VLM, allow_patterns=["*.json", "*.safetensors"])).glob("*.*"):
        if path.name == "preprocessor_config.json":
            settings = json.loads(path.read_text()) | {"size": {"longest_edge": longest_edge}}
            (folder / path.name).write_text(json.dumps(settings))
        else:
            (folder / path.name).symlink_to(path)
    return folder


@pytest.mark.hub
@pytest.mark.parametrize("longest_edge", [512, 2048])
async def test_smolvlm_answers_questions_about_real_pictures(tmp_path, longest_edge):
    folder = smol_vlm(tmp_path, longest_edge)
    async with AsyncEngine(folder, dtype="float32") as engine:
        for color, word in (("red", "HOTEL"), ("green", "MARKET")):
            colors = await engine.classify(ask(sign(color, word), "What color is the circle?"), [" Red", " Green"])
            assert next(iter(colors)).lower().strip() == color
            messages = ask(sign(color, word), "What word is written here?")
            completion = await engine.generate(messages, temperature=0, max_tokens=12, logprobs=True)
            assert word in completion.text.upper()
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    processor = transformers.Idefics3Processor(images, transformers.AutoTokenizer.from_pretrained(folder), 64)
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    inputs = vision.inputs_of(processor, messages, template)
    assert completion.prompt_token_ids == inputs["input_ids"][0].tolist()
    expected = vision.expected_logprobs(checkpoints.oracle(folder), inputs, completion.token_ids)
    assert (expected[-len(completion.logprobs) :] - torch.tensor(completion.logprobs)).abs().max() < 2e-3
