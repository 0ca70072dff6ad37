"""This module builds a fast tokenizer from a tiktoken vocabulary, as Kimi's checkpoints have no tokenizer.json."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from ...errors import ModelError
from ..files import read_text
from .byte_level import BYTES

# The file holds only tokens and their ranks. The rest is in the code of this class, which is never run here.
_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_RESERVED_TOKENS = 256
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = [
    r"\p{Han}+",
    _WORD % f"{_UPPER}*{_LOWER}+",
    _WORD % f"{_UPPER}+{_LOWER}*",
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def read_tiktoken(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """`settings` is the content of tokenizer_config.json."""
    if _KIMI_CLASS not in str(settings.get("auto_map")):
        raise ModelError(
            f"{path} is a tiktoken vocabulary, which doesn't say how to split text, and only Kimi's way is known. "
            "Pass tokenizer= a folder or hub name that has a tokenizer.json."
        )
    characters = {byte: character for character, byte in BYTES.items()}
    lines = (line.split() for line in read_text(path).splitlines() if line)
    ranks = {base64.b64decode(token).decode("latin-1").translate(characters): int(rank) for token, rank in lines}
    # tiktoken merges the pair that makes the token of the lowest rank.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex("|".join(_PIECES)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    # Added tokens get consecutive ids, so the gaps between the listed ones must be filled.
    listed = settings.get("added_tokens_decoder", {})
    indices = range(len(ranks), len(ranks) + _RESERVED_TOKENS)
    added = [listed.get(str(index), {"content": f"<|reserved_token_{index}|>"}) for index in indices]
    tokenizer.add_tokens(
        [AddedToken(token["content"], normalized=False, special=token.get("special", True)) for token in added]
    )
    return tokenizer
