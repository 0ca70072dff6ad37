"""This module lists the ways of splitting text for byte-level BPE, by the names in `tokenizer.ggml.pre`."""

from typing import NamedTuple

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before it left
    whole_words_first: bool = False  # a piece that is in the vocabulary is not merged from its bytes
    adds_bos: bool = False  # unless the file says otherwise
    nfc: bool = False


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return (
        rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _by_case(digits: str, ending: str) -> str:
    words = "|".join(
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}{ending}" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    )
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_BY_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling olmo mpt": Splitting((_GPT2,)),
    "smollm starcoder refact command-r minerva-7b": Splitting((r"\p{N}", _GPT2)),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": Splitting((_by_words("{1,3}"),), True, adds_bos=True),
    "smaug-bpe dbrx": Splitting((_by_words("{1,3}"),)),
    "minicpm5": Splitting((r"\p{N}{1,3}", _by_words("+")), True),
    "qwen2 deepseek-r1-qwen": Splitting((_by_words(""),), nfc=True),
    "megrez kormo f2llmv2 stablelm2": Splitting((_by_words(""),)),
    "qwen35": Splitting((_by_words("", r"\p{L}\p{M}"),), nfc=True),
    "tekken pixtral": Splitting((_by_case("", ""),), True, adds_bos=True),
    "gpt-4o": Splitting((_by_case("{1,3}", f"{_CONTRACTIONS}?"),), True),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
    ),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names.split()}
