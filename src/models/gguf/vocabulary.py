"""This module builds a tokenizer and its settings from a GGUF file's metadata."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ..config import ModelConfig
from ..tokenizers.spm import Piece, from_pieces

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return (
        rf"{_CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"
    )


def _by_case(digits: str, ending: str) -> str:
    words = "|".join(
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}{ending}" for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
    )
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# Pre-tokenizer regexes, by the name in tokenizer.ggml.pre. None means GPT-2's.
_QWEN = {"qwen2": _by_words(""), "deepseek-r1-qwen": _by_words(""), "qwen35": _by_words("", r"\p{L}\p{M}")}
_WHOLE_WORDS_FIRST = dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _by_words("{1,3}")) | {
    "tekken": _by_case("", ""),
    "gpt-4o": _by_case("{1,3}", f"{_CONTRACTIONS}?"),
}
_SPLITS = _QWEN | _WHOLE_WORDS_FIRST | {"gpt-2": None, "smollm": None}


def _named(metadata: ModelConfig, role: str) -> int | None:
    token = metadata.get(f"tokenizer.ggml.{role}_token_id")
    return token if type(token) is int and 0 <= token < len(metadata.get("tokenizer.ggml.tokens", [])) else None


def tokenizer_settings(metadata: ModelConfig) -> dict[str, Any]:
    roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    tokens = metadata.get("tokenizer.ggml.tokens")
    settings = {name: tokens[token] for role, name in roles.items() if (token := _named(metadata, role)) is not None}
    templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    stored = [{"name": name, "template": metadata.get(key)} for name, key in templates.items() if metadata.get(key)]
    return settings | {"chat_template": stored}


def generation_settings(metadata: ModelConfig) -> dict[str, Any]:
    ends = [token for role in ("eos", "eot", "eom") if (token := _named(metadata, role)) is not None]
    names = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
    return {"eos_token_id": ends} | {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in names.items()}


def tokenizer_of(metadata: ModelConfig) -> Tokenizer:
    kind, texts = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.tokens", [])
    if kind not in ("gpt2", "llama", "gemma4"):
        raise metadata.unimplemented("tokenizer.ggml.model", "only gpt2, llama and gemma4. Pass tokenizer= its own")
    kinds, scores = (metadata.get(f"tokenizer.ggml.{name}", [1] * len(texts)) for name in ("token_type", "scores"))
    pieces = [Piece(*each) for each in zip(texts, scores, kinds, strict=True)]
    # Spaces within tokens are escaped by the byte-level alphabet, so a literal space separates a merge's halves.
    halves = (merge.split(" ", 1) for merge in metadata.get("tokenizer.ggml.merges", []))
    merges = [(left, right) for left, right in halves]
    if kind == "gpt2":
        tokenizer = _byte_level(metadata, pieces, merges)
    else:
        prefix = bool(metadata.get("tokenizer.ggml.add_space_prefix", kind == "llama"))
        tokenizer = from_pieces(pieces, prefix, merges=merges if kind == "gemma4" else None)
    usual = kind != "gpt2" or metadata.get("tokenizer.ggml.pre") in _WHOLE_WORDS_FIRST.keys() - {"gpt-4o"}
    if (first := _named(metadata, "bos")) is not None and metadata.get("tokenizer.ggml.add_bos_token", usual):
        opening = {"id": "first", "ids": [first], "tokens": [texts[first]]}
        tokenizer.post_processor = processors.TemplateProcessing(single="first $A", special_tokens=[opening])
    return tokenizer


def _byte_level(metadata: ModelConfig, pieces: list[Piece], merges: list[tuple[str, str]]) -> Tokenizer:
    name = metadata.get("tokenizer.ggml.pre", "gpt-2")
    if name not in _SPLITS:
        raise metadata.unimplemented("tokenizer.ggml.pre", f"only {', '.join(_SPLITS)}. Pass tokenizer= its own")
    ids = {piece.text: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=name in _WHOLE_WORDS_FIRST))
    cuts: list[pre_tokenizers.PreTokenizer] = (
        [pre_tokenizers.Digits(individual_digits=True)] if name == "smollm" else []
    )
    if pattern := _SPLITS[name]:
        cuts.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=not pattern)])
    tokenizer.decoder = decoders.ByteLevel()
    if name in _QWEN:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_tokens(
        [AddedToken(piece.text, normalized=False, special=piece.is_special) for piece in pieces if piece.is_added]
    )
    return tokenizer
