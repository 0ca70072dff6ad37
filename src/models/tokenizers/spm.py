"""Makes a fast tokenizer from a SentencePiece file, for models whose own tokenizer is remote code."""

from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

from ...errors import ModelError
from ..files import check_content

_SPACE = "▁"


def read_sentencepiece(path: Path) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2 as schema

    check_content(path)
    model = schema.ModelProto.FromString(path.read_bytes())
    if model.trainer_spec.model_type != schema.TrainerSpec.BPE:
        raise ModelError(f"{path} is not a BPE model. Pass tokenizer= a folder that has a tokenizer.json.")
    kinds, settings = schema.ModelProto.SentencePiece, model.normalizer_spec
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == kinds.NORMAL}
    # SentencePiece joins the neighbours that make the best-scored piece.
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    unknown = next(piece.piece for piece in model.pieces if piece.type == kinds.UNKNOWN)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    encoding: list[normalizers.Normalizer] = (
        [normalizers.Precompiled(settings.precompiled_charsmap)] if settings.precompiled_charsmap else []
    )
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.remove_extra_whitespaces:
        encoding += [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    if settings.add_dummy_prefix:
        encoding.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence([*encoding, normalizers.Replace(" ", _SPACE)])
    tokenizer.decoder = decoders.Sequence(decoding)
    tokenizer.add_tokens(
        [
            AddedToken(piece.piece, normalized=False, special=piece.type != kinds.USER_DEFINED)
            for piece in model.pieces
            if piece.type in (kinds.CONTROL, kinds.UNKNOWN, kinds.USER_DEFINED)
        ]
    )
    return tokenizer
