"""Checkpoints with real dimensions and random weights. Making one needs no network."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from torch import Tensor

from tests.checkpoints import save_tokenizer
from tests.real_configs import CONFIGS

QUANTIZATIONS = {
    "AWQ": CONFIGS["mistral-7b-awq"]["quantization_config"],
    "GPTQ": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": False},
    "FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
}


def _save_byte_tokenizer(folder: Path, size: int) -> None:
    """Of Gemma's kind and size, which llama.cpp's converter insists on."""
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "ab"]
    pieces += [f"\u2581w{index}" for index in range(size - len(pieces))]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [("a", "b")], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    special = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)


def _quantized(method: str, layer: str, outputs: int, inputs: int, generator: torch.Generator) -> dict[str, Tensor]:
    def codes(rows: int, columns: int, low: int = -(2**31), high: int = 2**31) -> Tensor:
        return torch.randint(low, high, (rows, columns), generator=generator, device=generator.device)

    if method == "fp8":
        values = torch.randn(outputs, inputs, generator=generator, device=generator.device).mul_(90).clamp_(-448, 448)
        parts = {"weight": values.to(torch.float8_e4m3fn)}
        parts["weight_scale_inv"] = torch.full((outputs // 128, inputs // 128), 2e-4)
    elif method == "modelopt":
        parts = {"weight": codes(outputs, inputs // 2, 0, 256).byte(), "weight_scale_2": torch.tensor(1e-4)}
        parts["weight_scale"] = torch.full((outputs, inputs // 16), 64.0).to(torch.float8_e4m3fn)
    else:
        weight = codes(inputs, outputs // 8) if method == "awq" else codes(inputs // 8, outputs)
        parts = {"qweight": weight.int(), "qzeros": codes(inputs // 128, outputs // 8).int()}
        parts["scales"] = torch.full((inputs // 128, outputs), 0.003, dtype=torch.float16)
    return {f"{layer}.{name}": part for name, part in parts.items()}


def _mtp_head(outline: Any) -> list[tuple[str, Tensor]]:
    """Qwen3.5's head is a layer like the model's last, with a projection and three norms."""
    width = outline.config.hidden_size
    norms = [
        (f"mtp.{name}.weight", torch.empty(width)) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    ]
    layer = outline.model.layers[-1].named_parameters("mtp.layers.0")
    return [*norms, ("mtp.fc.weight", torch.empty(width, 2 * width, device="meta")), *layer]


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
    parameters += _mtp_head(outline) if getattr(config, "mtp_num_hidden_layers", 0) else []
    generator = torch.Generator("cuda" if torch.cuda.is_available() else "cpu").manual_seed(0)
    method = getattr(config, "quantization_config", {}).get("quant_method")
    dtype = torch.float16 if method in ("awq", "gptq") else torch.bfloat16
    for shard in range(shards):
        file, tensors = f"model-{shard + 1:05}-of-{shards:05}.safetensors", {}
        for key, parameter in parameters[shard::shards]:
            if method and key.endswith("_proj.weight"):
                tensors |= _quantized(method, key.removesuffix(".weight"), *parameter.shape, generator)
                continue
            values = torch.randn(parameter.shape, generator=generator, device=generator.device).mul_(0.02)
            tensors[key] = values.add_(1 if parameter.ndim == 1 else 0).to(dtype)
        places |= dict.fromkeys(tensors, file)
        save_file({key: tensor.cpu() for key, tensor in tensors.items()}, folder / file, metadata={"format": "pt"})
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder
