"""This module loads a model's tokenizer and chat templates, without transformers where the files allow it."""

import json
import os
import re
import secrets
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

import tokenizers

from ...errors import InvalidConfig, ModelError, describe
from ..files import ModelFiles, read_text
from .byte_level import BYTES
from .spm import read_sentencepiece
from .tiktoken import read_tiktoken

_NAMED = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
_MARKERS = re.compile(
    r"</?(think|(minimax:)?tool_call|tool_response|arg_key|arg_value)>|｜DSML｜|<\|.+>|<.+\|>|<｜.+｜>|\[/?[A-Z_]{4,}\]"
)


class Tokenizer:
    """This wraps a fast tokenizer. Encoding releases the GIL. `named` has the template variables, such as bos_token."""

    def __init__(self, files: ModelFiles, model_type: str, template: str | None, trust_remote_code: bool) -> None:
        settings = files.json("tokenizer_config.json")
        if "added_tokens_decoder" not in settings:
            settings |= files.json("special_tokens_map.json")
        self.named = {name: _content(settings[name]) for name in _NAMED if settings.get(name)}
        try:
            self.fast = _read_tokenizer(files, model_type, trust_remote_code)
            self._add_tokens(settings)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"Could not read the tokenizer of {files.name} ({describe(error)}). Download its tokenizer.json "
                "again, or pass tokenizer= a folder or hub name that has one."
            ) from error
        self.fast.no_truncation()
        self.fast.no_padding()
        self.templates = {"default": _given_template(template)} if template else _stored_templates(files, settings)
        self.additional_templates = {} if template else _additional_templates(files)
        if model_type == "baichuan":
            self._add_baichuan_roles(files.json("generation_config.json"))
        self.eos: int | None = self.fast.token_to_id(self.named.get("eos_token", ""))

        added = self.fast.get_added_tokens_decoder()
        self.special = {index for index, token in added.items() if token.special}
        source = "".join([*self.templates.values(), *self.additional_templates.values()])
        self._controls = {
            token.content
            for token in added.values()
            if len(token.content.strip()) > 1
            and (token.special or token.content in source or _MARKERS.fullmatch(token.content))
        }
        # Find the special tokens that the tokenizer adds before and after a text.
        plain, framed = self.encode("a"), self.fast.encode("a").ids
        start = next((i for i in range(len(framed)) if framed[i : i + len(plain)] == plain), 0)
        self.opening: list[int] = framed[:start]
        self.closing: list[int] = framed[start + len(plain) :]
        self.ordinary = plain  # a plain token that stands in for the preceding text when decoding
        # This caches, by id, the text that a token always adds after a whole character. Detokenizers fill it in.
        self.known_texts: list[str | None] = []
        if _decodes_tokens_apart(self.fast):
            self.known_texts = [None] * self.fast.get_vocab_size(with_added_tokens=False)
        self._nonce = "q" + secrets.token_hex(12)
        self._added = {token.content: index for index, token in added.items()}
        longest_first = sorted(self._controls, key=len, reverse=True)
        self._control_pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._make_aliases(added)

    def _add_tokens(self, settings: dict[str, Any]) -> None:
        listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        wanted = [tokenizers.AddedToken(t["content"], **{f: t[f] for f in _FLAGS if f in t}) for _, t in listed]
        known = {token.content for token in (*self.fast.get_added_tokens_decoder().values(), *wanted)}
        self.fast.add_tokens(wanted)
        self.fast.add_special_tokens([text for text in self.named.values() if text not in known])

    def _add_baichuan_roles(self, generation: dict[str, Any]) -> None:
        from ..architectures import baichuan  # it imports torch, which a scripted engine does without

        roles: dict[str, Any] = {
            name: self.fast.id_to_token(generation.get(f"{name}_id", usual))
            for name, usual in baichuan.ROLE_TOKENS.items()
        }
        if all(roles.values()):
            self.named |= roles
            self.fast.add_special_tokens(list(roles.values()))
            self.templates = self.templates or {"default": baichuan.CHAT_TEMPLATE}

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.fast.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        text: str = self.fast.decode(ids, skip_special_tokens=skip_special_tokens)
        return text

    def has_fixed_text(self, token: int) -> bool:
        """Returns whether `known_texts` may cache this token. A byte token's text depends on the bytes around it."""
        if token >= len(self.known_texts) or token in self.special:
            return False
        return not _BYTE_TOKEN.fullmatch(self.fast.id_to_token(token) or "")

    def added_in(self, text: str) -> dict[str, int]:
        """Returns the added tokens whose text occurs in `text`, with their ids."""
        return {content: token for content, token in self._added.items() if content in text and content.strip()}

    def spell(self, token: int) -> bytes:
        """Returns a token's bytes as it decodes in the middle of a text. They may be only part of a character."""
        text = self.decode([*self.ordinary, token], False)[len(self.decode(self.ordinary, False)) :]
        if "\ufffd" not in text:
            return text.encode()
        piece = self.fast.id_to_token(token) or text
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(BYTES.__getitem__, piece)) if BYTES.keys() >= set(piece) else text.encode()

    def shield(self, text: str, keep: Container[str] = ()) -> str:
        """Inserts a nonce into each special token in a user's text, so that `encode_shielded` treats it as plain
        text."""
        pieces = []
        done = at = 0
        while match := self._control_pattern.search(text, at):
            at = match.end()
            if match[0] not in keep:
                at = match.start() + 1
                pieces.append(text[done:at])
                done = at
        return self._nonce.join([*pieces, text[done:]]) if pieces else text

    def disguise(self, text: str, markers: Iterable[str]) -> str:
        """Shields these texts too, so that a chat template doesn't find them even if they are not special tokens."""
        for marker in markers:
            text = text.replace(marker, marker[0] + self._nonce + marker[1:])
        return text

    def unshield(self, text: str) -> str:
        return text.replace(self._nonce, "")

    def encode_shielded(self, text: str) -> list[int]:
        """Encodes text in which only the special tokens that were not shielded count as special.

        Encoding the pieces separately would change the ids where they meet. Instead, the real special tokens are
        replaced by aliases, which a second tokenizer recognizes in place of the originals.
        """
        if self._nonce not in text:
            return self.encode(text)
        text = self.unshield(self._control_pattern.sub(lambda match: self._aliases[match[0]], text))
        ids = self._aliased.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return [self._real_ids.get(index, index) for index in ids]

    def _make_aliases(self, added: dict[int, tokenizers.AddedToken]) -> None:
        """Builds the second tokenizer for `encode_shielded`. It shares the first one's vocabulary."""
        prefix = "q" + secrets.token_hex(12)
        self._aliases = {content: f"{prefix}{number}q" for number, content in enumerate(self._controls)}
        self._aliased = tokenizers.Tokenizer(self.fast.model)
        for stage in ("normalizer", "pre_tokenizer"):
            setattr(self._aliased, stage, getattr(self.fast, stage))
        renamed = {
            index: tokenizers.AddedToken(
                self._aliases.get(token.content, token.content), **{flag: getattr(token, flag) for flag in _FLAGS}
            )
            for index, token in added.items()
        }
        self._aliased.add_tokens(list(renamed.values()))
        self._real_ids = {self._aliased.token_to_id(token.content): index for index, token in renamed.items()}


def _decodes_tokens_apart(tokenizer: tokenizers.Tokenizer) -> bool:
    """Returns whether the decoder is byte-level BPE or SentencePiece. In others, the next token can change a text."""
    if tokenizer.decoder is None:
        return False
    decoder = json.loads(tokenizer.decoder.__getstate__())
    stages = decoder.get("decoders", [decoder])
    if stages[-1:] == [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]:  # affects only a text's first space
        stages = stages[:-1]
    return [stage["type"] for stage in stages] in (["ByteLevel"], ["Replace", "ByteFallback", "Fuse"])


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _read_tokenizer(files: ModelFiles, model_type: str, trust_remote_code: bool) -> tokenizers.Tokenizer:
    if own := files.own_tokenizer():
        return own
    if path := files.find("tokenizer.json"):
        return tokenizers.Tokenizer.from_str(read_text(path))
    if model_type == "baichuan":
        return read_sentencepiece(files.require("tokenizer.model"))
    if not any(map(files.find, ("tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model"))):
        if path := files.find("tiktoken.model"):
            return read_tiktoken(path, files.json("tokenizer_config.json"))
        raise ModelError(f"{files.name} has no tokenizer.json. Pass tokenizer= a folder or hub name that has one.")
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(**files.for_transformers, trust_remote_code=trust_remote_code)
    fast: tokenizers.Tokenizer = loaded.backend_tokenizer
    return fast


def _given_template(template: str) -> str:
    if "{{" in template or "{%" in template:
        return template
    if not os.path.isfile(path := Path(template).expanduser()):
        raise InvalidConfig(f"chat_template={template[:200]!r} is neither a file nor a Jinja template.")
    return read_text(path)


def _stored_templates(files: ModelFiles, settings: dict[str, Any]) -> dict[str, str]:
    if path := files.find("chat_template.jinja"):
        return {"default": read_text(path)}
    # A multimodal checkpoint may have its template only in its processor's file.
    stored = settings.get("chat_template") or files.json("chat_template.json").get("chat_template") or []
    return {"default": stored} if isinstance(stored, str) else {each["name"]: each["template"] for each in stored}


def _additional_templates(files: ModelFiles) -> dict[str, str]:
    """Reads the named templates, which have their own files. Only tool_use is ever selected."""
    path = files.find("additional_chat_templates/tool_use.jinja") if files.find("chat_template.jinja") else None
    return {"tool_use": read_text(path)} if path else {}
