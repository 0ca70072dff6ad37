"""Checkpoints with real dimensions and random weights. Making one needs no network."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from tests.checkpoints import save_tokenizer
from tests.real_configs import CONFIGS


def _save_byte_tokenizer(folder: Path, size: int) -> None:
    """Of Gemma's kind and size, which llama.cpp's converter insists on."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "ab"]
    pieces += [f"\u2581w{index}" for index in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("a", "b")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def _awq(layer: str, outputs: int, inputs: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    def codes(rows: int) -> torch.Tensor:
        return torch.randint(-(2**31), 2**31, (rows, outputs // 8), generator=generator, device=generator.device).int()

    scales = torch.full((inputs // 128, outputs), 0.003, dtype=torch.float16)
    return {f"{layer}.qweight": codes(inputs), f"{layer}.qzeros": codes(inputs // 128), f"{layer}.scales": scales}


def make(name: str, folder: Path, tokenizer_from: Path | None = None, **changes: object) -> Path:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    config = transformers.AutoConfig.for_model(**CONFIGS[name] | changes)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(outline).__name__]
    config.save_pretrained(folder)
    if config.model_type == "gemma4_text":
        _save_byte_tokenizer(folder, config.vocab_size)
    elif tokenizer_from:
        for file in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(tokenizer_from / file, folder)
    else:
        save_tokenizer(folder)
    parameters, places, shards = list(outline.named_parameters()), {}, 16
    parameters += [(key, buffer) for key, buffer in outline.named_buffers() if key.endswith("layer_scalar")]
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    is_awq = "quantization_config" in CONFIGS[name]
    for shard in range(shards):
        file, tensors = f"model-{shard + 1:05}-of-{shards:05}.safetensors", {}
        for key, parameter in parameters[shard::shards]:
            if is_awq and key.endswith("_proj.weight"):
                tensors |= _awq(key.removesuffix(".weight"), *parameter.shape, generator)
                continue
            values = torch.randn(parameter.shape, generator=generator, device=generator.device).mul_(0.02)
            tensors[key] = values.add_(1 if parameter.ndim == 1 else 0).to(torch.float16 if is_awq else torch.bfloat16)
        places |= dict.fromkeys(tensors, file)
        save_file({key: tensor.cpu() for key, tensor in tensors.items()}, folder / file, metadata={"format": "pt"})
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder
