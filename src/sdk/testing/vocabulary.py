"""The scripted engine's tokenizer has every byte, and short runs of letters, so a token is about two characters."""

from pathlib import Path
from string import ascii_lowercase
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from ...models.files import ModelFiles

END = "<|im_end|>"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPACE = "Ġ"  # as a byte-level tokenizer spells it


class ScriptedFiles(ModelFiles):
    def __init__(self) -> None:
        self.name, self.folder, self._hub = "scripted", None, None

    def find(self, name: str, download: bool = True) -> Path | None:
        return None

    def json(self, name: str) -> dict[str, Any]:
        return {"eos_token": END, "chat_template": _TEMPLATE} if name == "tokenizer_config.json" else {}

    def own_tokenizer(self) -> tokenizers.Tokenizer:
        pairs = [(first, second) for first in ascii_lowercase for second in ascii_lowercase]
        merges = [*pairs, *((_SPACE, rest) for rest in (*ascii_lowercase, *map("".join, pairs)))]
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        tokenizer = tokenizers.Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_special_tokens(["<|im_start|>", END])
        tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
        return tokenizer
