"""Checkpoints with real dimensions and random weights. Making one needs no network."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from tests.checkpoints import save_tokenizer
from tests.real_configs import CONFIGS


def make(name: str, folder: Path, tokenizer_from: Path | None = None) -> Path:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(outline).__name__]
    config.save_pretrained(folder)
    if tokenizer_from:
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tokenizer_from / file, folder)
    else:
        save_tokenizer(folder)
    parameters, places, shards = list(outline.named_parameters()), {}, 16
    generator = torch.Generator().manual_seed(0)
    for shard in range(shards):
        file, tensors = f"model-{shard + 1:05}-of-{shards:05}.safetensors", {}
        for key, parameter in parameters[shard::shards]:
            values = torch.randn(parameter.shape, generator=generator) * 0.02 + (parameter.ndim == 1)
            tensors[key], places[key] = values.bfloat16(), file
        save_file(tensors, folder / file, metadata={"format": "pt"})
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder
