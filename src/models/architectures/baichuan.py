"""Baichuan2 is Llama with a fused QKV projection and a normalized LM head. The 13B model uses ALiBi, not RoPE."""

from ...kernels.ops import Buffer
from ...kernels.weights import Vector
from ..builder import Builder
from ..layers.attention import ScoreOptions, attention, attention_weights
from ..layers.positions import alibi_slopes, full_rope
from . import llama
from .family import Family

_FIRST_VERSION_VOCABULARY = 64000  # Baichuan 1 differs only in not normalizing its LM head

# The checkpoint has no chat template. Its code builds chats from two token ids in generation_config.json.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ assistant_token }}"
    "{% elif message.role != 'system' %}{{ user_token }}{% endif %}"
    "{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}{{ assistant_token }}{% endif %}"
)
ROLE_TOKENS = {"user_token": 195, "assistant_token": 196}


def record(model: Builder) -> None:
    # No config field says whether a model uses RoPE or ALiBi. The two published widths are known, and otherwise only
    # RoPE configs have max_position_embeddings.
    uses_rope = model.width == 4096 or (model.width != 5120 and model.config.get("max_position_embeddings"))
    slopes = Vector(model.heads, lambda: alibi_slopes(model.heads))
    scores = ScoreOptions(full_rope(model)) if uses_rope else ScoreOptions(slopes=slopes)

    def attend(x: Buffer, layer: int, prefix: str) -> None:
        attention(model, x, attention_weights(model, prefix, fused="W_pack"), scores)

    model.embed("model.embed_tokens")
    llama.decoder(model, attend, llama.gated_mlp(model))
    model.head("model.norm", unit_rows=model.vocabulary != _FIRST_VERSION_VOCABULARY)


BAICHUAN = Family(record, {"vocab_size": 125696, "rms_norm_eps": 1e-6, "model_max_length": 4096})
