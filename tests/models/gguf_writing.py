"""Writes a one-layer Llama as a GGUF file, with tensors of any types."""

import hashlib
import json

import gguf
import numpy as np
import tokenizers
import torch
from safetensors.torch import load_file

from tests.checkpoints import CHATML, variant

Kind = gguf.GGMLQuantizationType
WRITTEN_BY_THE_LIBRARY = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "TQ1_0", "TQ2_0")
# Where a block has each of its float16 scales, and a size for it that keeps the weights near 0.1.
HALVES = {
    "Q8_0": {0: 1e-3}, "Q4_0": {0: 1e-2}, "Q4_1": {0: 1e-2, 2: -0.075}, "Q5_0": {0: 5e-3}, "Q5_1": {0: 5e-3, 2: -0.08},
    "Q2_K": {80: 4e-3, 82: 6e-3}, "Q3_K": {108: 1e-3}, "Q4_K": {0: 2e-4, 2: 1.5e-3}, "Q5_K": {0: 1e-4, 2: 1.5e-3},
    "Q6_K": {208: 4e-5}, "IQ4_NL": {0: 1e-3}, "IQ4_XS": {0: 4e-5}, "IQ3_S": {0: 4e-4}, "IQ3_XXS": {0: 4e-4},
    "IQ2_S": {0: 1e-3}, "IQ2_XS": {0: 1e-3}, "IQ2_XXS": {0: 1e-3}, "IQ1_S": {0: 1e-2},
}  # fmt: skip


def noise(seed, count):
    """Returns random bytes that depend on no library's generator."""
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(count), np.uint8).copy()


def random_blocks(weight, kind):
    """The library can't write most types, but it reads any bytes."""
    if kind == "F32":
        return weight
    elements, size = gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks = noise(f"{kind} {weight.shape}", weight.size // elements * size).reshape(-1, size)
    for at, scale in HALVES.get(kind, {}).items():
        blocks[:, at : at + 2] = (scale * (1 + blocks[:, at, None] / 256)).astype(np.float16).view(np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 3
    if kind == "NVFP4":
        blocks[:, :4] %= 24
    if kind == "IQ1_M":
        blocks[:, -1] = blocks[:, -1] & 15 | 0x20  # the top four bits of its float16 scale
        blocks[:, -3] &= 0x3F
    return blocks.reshape(len(weight), -1)


def quantized(weight, kind):
    return gguf.quantize(weight, Kind[kind]) if kind in WRITTEN_BY_THE_LIBRARY else random_blocks(weight, kind)


def save_gguf(model, folder, kind_of, encode=quantized, **options):
    """Returns the file, and a checkpoint of the floats that it stands for."""
    config, vocabulary = (json.loads((model / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", **options)
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    fast = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    added = {token["id"]: 3 if token["special"] else 4 for token in vocabulary["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([fast.id_to_token(token) for token in range(fast.get_vocab_size())])
    writer.add_token_types([added.get(token, 1) for token in range(fast.get_vocab_size())])
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["model"]["merges"]])
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHATML)
    names, floats = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), {}
    for name, tensor in load_file(model / "model.safetensors").items():
        kind = "F32" if tensor.ndim == 1 else kind_of(name)
        data = encode(tensor.numpy(), kind)
        floats[name] = torch.from_numpy(gguf.dequantize(data, Kind[kind]).copy())
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.reshape(-1, 2, 32, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=Kind[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("*.gguf")), variant(model, folder / "floats", lambda weights: weights.update(floats))
