"""Random embedding models and rerankers, saved as sentence-transformers' are."""

import json
import random

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors

from tests.checkpoints import SIZES, TEXT, save_tokenizer

FIELDS = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1, "pad_token_id": 3},
    "mpnet": {"pad_token_id": 1},
    "modernbert": {"num_hidden_layers": 3, "local_attention": 40, "cls_token_id": 1, "sep_token_id": 2},
    "qwen3": {"head_dim": 16},
}


def save_pooled(model_type, folder, mode="mean", dense=0, reranks=False, **fields):
    sizes = {name: value for name, value in SIZES.items() if "key_value" not in name or model_type == "qwen3"}
    config = transformers.AutoConfig.for_model(model_type, **sizes | FIELDS[model_type] | fields, num_labels=1)
    kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=1.5 * parameter.shape[-1] ** -0.5)
        projection = {"linear.weight": torch.randn(dense, 64) / 8, "linear.bias": torch.randn(dense)}
    model.save_pretrained(folder)
    _save_tokenizer(folder, has_parts=model_type == "bert")
    if not reranks:
        _save_modules(folder, mode, projection if dense else None)
    return folder


def _save_tokenizer(folder, has_parts):
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * has_parts]
    save_tokenizer(
        folder, chat_template=None, pad_token="<|endoftext|>", model_max_length=300, model_input_names=inputs
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start, end = "<|endoftext|>", "<|im_end|>"
    pair = f"{start} $A {end} $B:1 {end}:1" if has_parts else f"{start} $A {end} {end} $B {end}"
    tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A {end}", pair, [(start, 0), (end, 2)])
    tokenizer.save(str(folder / "tokenizer.json"))


def _save_modules(folder, mode, projection):
    configs = {"Pooling": {"word_embedding_dimension": 64, "pooling_mode": mode}}
    if projection:
        sizes = {"in_features": 64, "out_features": len(projection["linear.bias"]), "bias": True}
        configs["Dense"] = sizes | {"activation_function": "torch.nn.modules.activation.Tanh"}
    for kind, config in configs.items():
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config))
    if projection:
        save_file(projection, folder / "Dense/model.safetensors")
    modules = [
        {"idx": n, "name": str(n), "path": kind if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(["Transformer", *configs, "Normalize"])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "Find: "}}))


def texts(*lengths, seed=0):
    """Of so many words."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(TEXT.split(), k=length)) for length in lengths]
