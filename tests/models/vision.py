"""Random multimodal checkpoints, with transformers' processors and models as their oracle."""

import copy
import functools
import importlib
import io
import json
import sys
from types import SimpleNamespace
from unittest import mock

import numpy
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests import checkpoints

SPECIAL = [
    "<image>", "<boi>", "<eoi>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "[IMG_BREAK]",
    "[IMG_END]", "<|video|>",
]  # fmt: skip
IMAGE, OPENING, CLOSING = range(314, 317)
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = checkpoints.SIZES | {"max_position_embeddings": 2048, "head_dim": 16}
_SIGLIP = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
}
_QWEN = {
    "depth": 3, "hidden_size": 48, "intermediate_size": 80, "num_heads": 2, "patch_size": 4, "out_hidden_size": 64,
    "num_position_embeddings": 25,
}  # fmt: skip
_QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": OPENING, "vision_end_token_id": CLOSING}
_QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
_MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 32,
    "rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
}  # fmt: skip
_SPARSE = {"hc_count": 2, "hc_lowrank": 32, "indexer_n_heads": 16, "indexer_head_dim": 24, "indexer_budget": 12}
_WINDOWS = {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"], "sliding_window": 24}
_GEMMA4_TEXT = _TEXT | _WINDOWS | {"global_head_dim": 32, "vocab_size_per_layer_input": checkpoints.VOCABULARY}
_GEMMA4 = _SIGLIP | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 256, "pooling_kernel_size": 2}
_GEMMA4_IDS = {"image_token_id": IMAGE, "boi_token_id": OPENING, "eoi_token_id": CLOSING}
_GEMMA4_PROCESSOR = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}


def _case(model_type, text, vision, fields, classes, settings, placeholder="<image>", **processor):
    config = {"text_config": text, "vision_config": vision, **fields}
    return SimpleNamespace(
        model_type=model_type, config=config, classes=classes, settings=settings, placeholder=placeholder,
        processor=processor,
    )  # fmt: skip


def _qwen(model_type, text, **vision):
    classes = "Qwen2VLImageProcessorPil", "Qwen3VLProcessor"
    return _case(model_type, _TEXT | text, _QWEN | vision, _QWEN_IDS, classes, _QWEN_PROCESSOR, "<boi><image><eoi>")


def _smol(model_type, tile):
    settings = {"size": {"longest_edge": 2 * tile}, "max_image_size": {"longest_edge": tile}}
    text, fields = _TEXT | {"model_type": "llama"}, {"image_token_id": IMAGE, "scale_factor": 2}
    classes = "Idefics3ImageProcessorPil", "Idefics3Processor"
    return _case(model_type, text, _SIGLIP | {"image_size": tile}, fields, classes, settings, image_seq_len=9)


def _gemma4(text, **vision):
    classes = "Gemma4ImageProcessorPil", "Gemma4Processor"
    return _case("gemma4", _GEMMA4_TEXT | text, _GEMMA4 | vision, _GEMMA4_IDS, classes, _GEMMA4_PROCESSOR)


CASES = {
    "idefics3": _smol("idefics3", 24),
    "smolvlm": _smol("smolvlm", 26),  # as in the 2.2B models, a tile is no whole number of patches
    "qwen3_vl": _qwen("qwen3_vl", {"rope_parameters": _MROPE}, deepstack_visual_indexes=[0, 2]),
    "qwen3_vl_moe": _qwen(
        "qwen3_vl_moe",
        {"rope_parameters": _MROPE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
        deepstack_visual_indexes=[1],
    ),
    "qwen3_5": _qwen("qwen3_5", _HYBRID),
    "qwen4": _qwen("qwen4", _HYBRID | _SPARSE),
    "gemma3": _case(
        "gemma3",
        _TEXT | _WINDOWS,
        _SIGLIP | {"image_size": 48},
        {"mm_tokens_per_image": 36, "image_token_index": IMAGE, "boi_token_index": OPENING, "eoi_token_index": CLOSING},
        ("Gemma3ImageProcessorPil", "Gemma3Processor"),
        {"size": {"height": 48, "width": 48}},
        "<boi>",
        image_seq_length=36,
    ),
    "gemma4": _gemma4({"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}, standardize=True),
    "gemma4_small": _gemma4({"hidden_size_per_layer_input": 16}, use_clipped_linears=True),
    "mistral3": _case(
        "mistral3",
        _TEXT | {"model_type": "mistral", "sliding_window": None},
        _SIGLIP | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"},
        {"image_token_index": IMAGE, "spatial_merge_size": 2, "multimodal_projector_bias": True},
        ("PixtralImageProcessorPil", "PixtralProcessor"),
        {"size": {"longest_edge": 64}, "patch_size": 4},
        patch_size=4,
        spatial_merge_size=2,
        image_token="<image>",
    ),
}


def save_vision_model(name, folder):
    case = CASES[name]
    checkpoints.save_random_model(
        transformers.AutoConfig.for_model(case.model_type, **copy.deepcopy(case.config)), folder
    )
    weights, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(0)
    for key, tensor in weights.items():
        if key.endswith(("put_min", "put_max")):  # tight enough to clip
            tensor.fill_((1 + torch.rand((), generator=generator)) * (1 if key.endswith("max") else -1))
        elif key.endswith(("std_bias", "std_scale")):
            tensor.normal_(1, generator=generator)
        elif tensor.ndim > 3:  # a convolution, whose inputs are all but its first axis
            tensor.normal_(std=tensor[0].numel() ** -0.5, generator=generator)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    checkpoints.save_tokenizer(folder, chat_template=_TEMPLATE.replace("PLACEHOLDER", case.placeholder))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<unused{number}>" for number in range(tokenizer.get_vocab_size(), IMAGE)] + SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    getattr(transformers, case.classes[0])(**case.settings).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(case.processor))
    return folder


@functools.cache
def processor_of(name, folder):
    case = CASES[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for kind, token in (("image", IMAGE), ("boi", OPENING), ("eoi", CLOSING)):
        for own in {kind, {"boi": "vision_start", "eoi": "vision_end"}.get(kind, kind)}:
            vars(tokenizer).update({f"{own}_token": SPECIAL[token - IMAGE], f"{own}_token_id": token})
    parts = {"image_processor": getattr(transformers, case.classes[0]).from_pretrained(folder), "tokenizer": tokenizer}
    vars(tokenizer).update(audio_token="<audio>", boa_token="<audio>", eoa_token="<audio>")
    # The top-level package hides some processors when torchvision is missing.
    family = {"Qwen3VLProcessor": "qwen3_vl"}.get(case.classes[1], case.classes[1].removesuffix("Processor").lower())
    pixtral = "transformers.models.pixtral.image_processing_"
    sys.modules.setdefault(pixtral + "pixtral", importlib.import_module(pixtral + "pil_pixtral"))
    kind = getattr(importlib.import_module(f"transformers.models.{family}.processing_{family}"), case.classes[1])
    # The parts for video and sound need torchvision, and no image goes through them.
    absent = {part: SimpleNamespace() for part in kind.get_attributes() if part not in parts}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, **absent, **case.processor)


def images_in(messages):
    contents = (message["content"] for message in messages if isinstance(message["content"], list))
    return [part["image"] for content in contents for part in content if part["type"] == "image"]


def inputs_of(processor, messages, template=None):
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    images = [images_in(messages)]
    return dict(processor(text=[text], images=images, add_special_tokens=False, padding=False, return_tensors="pt"))


def expected_logprobs(model, inputs, generated):
    """The log-probability of each token of the prompt and the reply, from the second on."""
    inputs, more = dict(inputs), torch.tensor([generated], dtype=torch.long)
    for name, tail in (("input_ids", more), ("attention_mask", more * 0 + 1), ("token_type_ids", more * 0)):
        for key in {name, f"mm_{name}"} & inputs.keys():
            inputs[key] = torch.cat([inputs[key], tail], dim=1)
    with torch.no_grad():
        table = model(**inputs, use_cache=False).logits[0].float().log_softmax(-1)
    return checkpoints.picked(table, inputs["input_ids"][0].tolist())


def error_against(name, folder, messages, completion, model=None):
    """Checks the prompt's ids, and returns the largest difference among the log-probabilities that there are."""
    inputs = inputs_of(processor_of(name, folder), messages)
    assert completion.prompt_token_ids == inputs["input_ids"][0].tolist()
    ours = (completion.prompt_logprobs or [None])[1:] + completion.logprobs
    theirs = expected_logprobs(model or checkpoints.oracle(folder), inputs, completion.token_ids)[-len(ours) :]
    return max(abs(own - other) for own, other in zip(ours, theirs.tolist()) if own is not None)


def picture(width, height, seed=0):
    """Smooth shapes under noise, so that neither resizing nor a swap of two patches goes unnoticed."""
    generator = numpy.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(0, 200, (5, 5, 3), numpy.uint8)).resize((width, height))
    return Image.fromarray(numpy.asarray(coarse) + generator.integers(0, 56, (height, width, 3), numpy.uint8) // 2)


def encoded(image, format="PNG", **options):
    image.save(data := io.BytesIO(), format, **options)
    return data.getvalue()


def parts(*items):
    return [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in items
    ]


def ask(*items):
    return [{"role": "user", "content": parts(*items)}]


# A reply must not hold an image token, since transformers would look for its features.
PLAIN_REPLY = {"allowed_token_ids": range(3, 300), "temperature": 0, "logprobs": True, "max_tokens": 6}
CONVERSATION = [
    {"role": "system", "content": "Look."},
    *ask(picture(70, 45), "What is this?"),
    {"role": "assistant", "content": "A river."},
    *ask("And these ", picture(20, 90, 1), picture(33, 31, 2), " in the north?"),
]
