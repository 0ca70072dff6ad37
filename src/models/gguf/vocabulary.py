"""This module builds a tokenizer and its settings from a GGUF file's metadata."""

import logging
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ..tokenizers.spm import Piece, from_pieces
from .metadata import Metadata
from .pre_tokenizers import SPLITTINGS, Splitting

logger = logging.getLogger("headrace")
_NORMAL, _CONTROL = 1, 3  # token types
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
# A file has room for few end tokens, so llama.cpp also knows them by their spelling.
_ENDS = {
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<｜end▁of▁sentence｜>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>",
}  # fmt: skip
_ENDS_IF_CONTROL = {"</s>", "<EOT>"}  # some vocabularies have these as ordinary text
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
# The settings of llama.cpp's sampler that ours lacks, with the values that turn them off.
_OTHER_SAMPLING = {
    "general.sampling.mirostat": 0,
    "general.sampling.xtc_probability": 0,
    "general.sampling.penalty_last_n": -1,
    "general.sampling.sequence": "",
    "tokenizer.ggml.suppress_tokens": [],
}
_CURE = "Pass tokenizer= the hub name or folder of the model that the file was made from"


def _texts(metadata: Metadata) -> list[str]:
    return metadata.array("tokenizer.ggml.tokens", str)


def _named(metadata: Metadata, role: str) -> int | None:
    """As in llama.cpp, an id that is outside the vocabulary counts as not given."""
    usual = _SENTENCEPIECE_IDS.get(role) if metadata.get("tokenizer.ggml.model") == "llama" else None
    choices = (metadata.typed(f"tokenizer.ggml.{role}_token_id", int), usual)
    return next((token for token in choices if token is not None and 0 <= token < len(_texts(metadata))), None)


def tokenizer_settings(metadata: Metadata) -> dict[str, Any]:
    roles = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
    texts = _texts(metadata)
    settings = {name: texts[token] for role, name in roles.items() if (token := _named(metadata, role)) is not None}
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    stored = [{"name": name, "template": text} for name, key in keys.items() if (text := metadata.typed(key, str))]
    return settings | {"chat_template": stored}


def generation_settings(metadata: Metadata) -> dict[str, Any]:
    """Stored batch jobs are stamped with a digest of these, so they must not change for the same file."""
    ends = [token for role in ("eos", "eot", "eom") if (token := _named(metadata, role)) is not None]
    settings = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in _SAMPLING.items()}
    penalty = metadata.number("general.sampling.penalty_repeat", 1)
    if penalty != 1 and metadata.get("general.sampling.penalty_last_n") != 0:
        settings["repetition_penalty"] = penalty
    return {"eos_token_id": ends} | settings


def other_end_tokens(metadata: Metadata) -> list[int]:
    """Returns the tokens that end a generation in llama.cpp, beside those of `generation_settings`."""
    kinds = metadata.array("tokenizer.ggml.token_type", int)
    spelled = {
        text: token
        for token, text in enumerate(_texts(metadata))
        if text in _ENDS or (text in _ENDS_IF_CONTROL and kinds[token : token + 1] == [_CONTROL])
    }
    if "<|call|>" in spelled:  # in gpt-oss's format, <|end|> only closes one message of a reply
        spelled.pop("<|end|>", None)
    named = [token for role in ("fim_pad", "fim_rep", "fim_sep") if (token := _named(metadata, role)) is not None]
    return [*spelled.values(), *named, *metadata.array("tokenizer.ggml.eos_token_ids", int)]


def unused_sampling_keys(metadata: Metadata) -> list[str]:
    return [key for key, off in _OTHER_SAMPLING.items() if metadata.get(key, off) != off]


def tokenizer_of(metadata: Metadata) -> Tokenizer:
    kind, pieces = metadata.get("tokenizer.ggml.model"), _pieces(metadata)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise metadata.unimplemented("tokenizer.ggml.model", f"only gpt2, llama and gemma4. {_CURE}")
    merges = _merges(metadata)
    if kind == "gpt2":
        splitting = _splitting(metadata)
        tokenizer, adds_bos, nfc = _byte_level(metadata, pieces, merges, splitting), splitting.adds_bos, splitting.nfc
    else:
        tokenizer, adds_bos, nfc = _sentencepiece(metadata, pieces, merges if kind == "gemma4" else None), True, False
    if metadata.typed("tokenizer.ggml.normalizer.nfc", bool, nfc):
        later = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *later])
    # Gemma 4 needs its BOS token, and llama.cpp adds it even to the early files that say otherwise.
    adds_bos = metadata.typed("tokenizer.ggml.add_bos_token", bool, adds_bos) or kind == "gemma4"
    adds = {"bos": adds_bos, "eos": metadata.typed("tokenizer.ggml.add_eos_token", bool, False)}
    added = {role: token for role in adds if adds[role] and (token := _named(metadata, role)) is not None}
    if added:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos", "$A", "eos") if part in ("$A", *added)],
            special_tokens=[
                {"id": role, "ids": [token], "tokens": [pieces[token].text]} for role, token in added.items()
            ],
        )
    metadata.refuse_other_keys(of_tokenizer=True)
    return tokenizer


def _pieces(metadata: Metadata) -> list[Piece]:
    texts = _texts(metadata)

    def each(name: str, *kinds: type) -> list[Any]:
        values = metadata.array(name, *kinds) or [_NORMAL] * len(texts)
        if len(values) < len(texts):
            raise metadata.error(name, f"it must have an entry for each of the {len(texts):,} tokens")
        return values

    # Older files mark some end tokens as ordinary, and a template's text would then be spelled in pieces.
    return [
        Piece(text, score, _CONTROL if kind == _NORMAL and text in _ENDS else kind)
        for text, score, kind in zip(
            texts, each("tokenizer.ggml.scores", float, int), each("tokenizer.ggml.token_type", int)
        )
    ]


def _merges(metadata: Metadata) -> list[tuple[str, str]]:
    # Spaces within tokens are escaped, so a literal space separates a merge's halves.
    halves = (merge.partition(" ") for merge in metadata.array("tokenizer.ggml.merges", str))
    merges = [(left, right) for left, _, right in halves]
    if not merges and metadata.get("tokenizer.ggml.model") != "llama":
        raise metadata.error("tokenizer.ggml.merges", f"BPE needs them. {_CURE}")
    return merges


def _sentencepiece(metadata: Metadata, pieces: list[Piece], merges: list[tuple[str, str]] | None) -> Tokenizer:
    metadata.get("tokenizer.ggml.pre")  # only byte-level BPE splits its text
    metadata.expect("tokenizer.ggml.metaspace.prepend_scheme", "never", "first", "always")
    scheme = metadata.get("tokenizer.ggml.metaspace.prepend_scheme")
    adds_space = (
        metadata.typed("tokenizer.ggml.add_space_prefix", bool, not merges or bool(scheme)) and scheme != "never"
    )
    tokenizer = from_pieces(pieces, adds_space, merges=merges)
    if adds_space and scheme == "first":  # no space is added after a special token
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


def _splitting(metadata: Metadata) -> Splitting:
    name = metadata.typed("tokenizer.ggml.pre", str)
    if not name:
        # GPT-2's pattern splits a full stop from a line break, so such a token shows that the model has another.
        if ".Ċ" in _texts(metadata):
            raise metadata.error("tokenizer.ggml.pre", f"so it does not say how text is split. {_CURE}")
        logger.warning("%s lacks tokenizer.ggml.pre, so text is split as for GPT-2. %s.", metadata.file, _CURE)
        name = "gpt-2"
    if name not in SPLITTINGS:
        raise metadata.unimplemented("tokenizer.ggml.pre", f"only {', '.join(SPLITTINGS)}. {_CURE}")
    return SPLITTINGS[name]


def _byte_level(
    metadata: Metadata, pieces: list[Piece], merges: list[tuple[str, str]], splitting: Splitting
) -> Tokenizer:
    metadata.get("tokenizer.ggml.add_space_prefix")  # llama.cpp adds no space for byte-level BPE, whatever this says
    metadata.expect("tokenizer.ggml.metaspace.prepend_scheme", "never")
    ids = {piece.text: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.whole_words_first))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [AddedToken(piece.text, normalized=False, special=piece.is_special) for piece in pieces if piece.is_added]
    )
    return tokenizer
