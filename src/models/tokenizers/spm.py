"""This module builds a fast tokenizer from a SentencePiece vocabulary, for models without a tokenizer.json."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

from ...errors import ModelError
from ..files import check_content

_SPACE = "▁"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = range(1, 5)  # SentencePiece's piece types, which GGUF shares


class Piece(NamedTuple):
    text: str
    score: float
    kind: int

    @property
    def is_special(self) -> bool:
        return self.kind in (_UNKNOWN, _CONTROL)

    @property
    def is_added(self) -> bool:
        return self.is_special or self.kind == _USER_DEFINED


def read_sentencepiece(path: Path) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2 as schema

    check_content(path)
    model = schema.ModelProto.FromString(path.read_bytes())
    if model.trainer_spec.model_type != schema.TrainerSpec.BPE:
        raise ModelError(f"{path} is not a BPE model. Pass tokenizer= a folder that has a tokenizer.json.")
    settings = model.normalizer_spec
    cleaning: list[normalizers.Normalizer] = []
    if settings.precompiled_charsmap:
        cleaning.append(normalizers.Precompiled(settings.precompiled_charsmap))
    if settings.remove_extra_whitespaces:
        cleaning += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    pieces = [Piece(each.piece, each.score, each.type) for each in model.pieces]
    return from_pieces(pieces, settings.add_dummy_prefix, cleaning)


def _best_first(pieces: list[Piece]) -> list[tuple[str, str]]:
    """Derives BPE merges in order of score, since SentencePiece merges the pair that makes the best-scoring piece."""
    scores = {piece.text: piece.score for piece in pieces if piece.kind == _NORMAL}
    return [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]


def from_pieces(
    pieces: list[Piece],
    adds_space: bool,
    cleaning: Sequence[normalizers.Normalizer] = (),
    merges: list[tuple[str, str]] | None = None,
) -> Tokenizer:
    ids = {piece.text: index for index, piece in enumerate(pieces)}
    unknown = next((piece.text for piece in pieces if piece.kind == _UNKNOWN), None)
    tokenizer = Tokenizer(
        models.BPE(ids, merges or _best_first(pieces), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    encoding = list(cleaning)
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if adds_space:
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence([*encoding, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(decoding)
    tokenizer.add_tokens(
        [AddedToken(piece.text, normalized=False, special=piece.is_special) for piece in pieces if piece.is_added]
    )
    return tokenizer
