"""The model families that run on our own kernels, by config.json's `model_type`."""

from . import baichuan, gemma, gpt2, llama, mixtral, phi3, qwen, qwen3_5
from .family import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "mixtral": mixtral.MIXTRAL,
    "qwen2": qwen.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_moe": qwen.QWEN3_MOE,
    "qwen3_next": qwen3_5.QWEN3_NEXT,
    "qwen3_5_text": qwen3_5.QWEN3_5,
    "qwen3_5_moe_text": qwen3_5.QWEN3_5_MOE,
    "gemma": gemma.GEMMA,
    "gemma2": gemma.GEMMA2,
    "gemma3_text": gemma.GEMMA3,
    "phi3": phi3.PHI3,
    "gpt2": gpt2.GPT2,
    "baichuan": baichuan.BAICHUAN,
}
# Multimodal models, and the type of the text model inside each.
WRAPPERS = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
