"""Random checkpoints, and transformers as the oracle for them."""

import copy
import functools
import json
import random
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRITON = {"backend": "triton", "device": "cuda" if torch.cuda.is_available() else "cpu"}
BACKENDS = {"native": {"backend": "native"}, "reference": {"backend": "reference", "device": "cpu"}, "triton": TRITON}
VOCABULARY = 333
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
TEXT = "The quick brown fox jumps over the lazy dog, and then the other dog runs to the river in the north."


def save_tokenizer(folder, **settings):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=310, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
        "tokenizer_class": "PreTrainedTokenizerFast",
        **settings,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def model_class(config):
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not hasattr(config, "text_config"):
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def save_random_model(config, folder, maker=None):
    """Weights are large enough that a mistake in any part moves the log-probabilities."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = (maker or model_class(config)).from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
            elif parameter.is_floating_point() and parameter.numel() > 1:
                parameter.normal_(std=1.5 * parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
                buffer.add_(0.2 * torch.randn_like(buffer))
            elif name.endswith("tid2eid"):  # a token may list one expert twice
                buffer.random_(config.n_routed_experts)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_random(model_type, folder, **fields):
    given = {name: value for name, value in copy.deepcopy(SIZES | fields).items() if value is not ...}
    return save_random_model(transformers.AutoConfig.for_model(model_type, **given), folder)


def variant(original, folder, tensors=None, **fields):
    """A copy with other config fields, and with `tensors` applied to its weights. `...` removes a field."""
    shutil.copytree(original, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | fields
    (folder / "config.json").write_text(json.dumps({name: value for name, value in config.items() if value is not ...}))
    if tensors:
        weights = load_file(original / "model.safetensors")
        tensors(weights)
        save_file({name: value.contiguous() for name, value in weights.items()}, folder / "model.safetensors")
    return folder


@functools.lru_cache(maxsize=2)
def oracle(model, dtype=torch.float32):
    maker = model_class(transformers.AutoConfig.from_pretrained(model))
    return maker.from_pretrained(model, dtype=dtype, attn_implementation="eager").eval()


def logprobs(model, ids, dtype=torch.float32):
    """Row i is the distribution of token i + 1."""
    with torch.no_grad():
        return oracle(model, dtype)(input_ids=torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)


def picked(table, ids):
    return table[torch.arange(len(ids) - 1), ids[1:]]


def error_against(model, completion):
    """The largest difference from transformers, over every log-probability that the completion has."""
    ids = completion.prompt_token_ids + completion.token_ids
    ours = torch.tensor((completion.prompt_logprobs or [None])[1:] + (completion.logprobs or []))
    return float((picked(logprobs(model, ids), ids)[-len(ours) :] - ours).abs().max())


def random_prompts(count, shortest, longest, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, 300), k=rng.randint(shortest, longest)) for _ in range(count)]
