"""This module learns from a chat template how the assistant's turn ends.

A generation config often leaves that token out, as when a base model was tuned on chats.
"""

from datetime import datetime
from typing import NamedTuple

from ...errors import InvalidRequest
from ...params import SamplingParams
from .encoding import PromptEncoder

_REPLY, _NEXT = "zreplyz", "znextz"
_PROBE = (("user", "Q"), ("assistant", _REPLY), ("user", _NEXT))


class TurnEnd(NamedTuple):
    """A template ends a turn with a control token, or with plain text, or with nothing that can be recognized."""

    token: int | None = None
    stops: tuple[str, ...] = ()


def learn_turn_end(encoder: PromptEncoder) -> TurnEnd:
    tokenizer = encoder.tokenizer
    chat = [{"role": role, "content": content} for role, content in _PROBE]
    try:
        ids = encoder.encode(chat, SamplingParams(), [], datetime.now(), must_fit=False).ids
    except InvalidRequest:  # the template takes only one turn
        return TurnEnd()
    between, found, _ = tokenizer.decode(ids, skip_special_tokens=False).partition(_REPLY)[2].partition(_NEXT)
    text = between.lstrip() if found else ""
    leading = {each: token for each, token in tokenizer.added_in(text).items() if text.startswith(each)}
    control = max(leading, key=len, default="")
    if control and control in encoder.chats.format.markers(with_calls=True):
        return TurnEnd()  # gpt-oss ends its reasoning with the same token
    if control and (leading[control] in tokenizer.special or control[0] in "<["):
        return TurnEnd(token=leading[control])
    # Punctuation alone would also match within a reply.
    line = text.partition("\n")[0].rstrip()
    return TurnEnd(stops=(between.removesuffix(text) + line,)) if any(map(str.isalpha, line)) else TurnEnd()
