"""A protocol describes a request for generated text to the router with these types."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...params import SamplingParams
from ...results import Completion, Token
from .bodies import Json

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ReplyContext:
    model: str
    tokenizer: "Tokenizer"
    id: str
    created: int  # Unix time


class ReplyWriter(ABC):
    """A writer makes one reply: a JSON body from `whole`, or server-sent events from the other methods.

    A stream is `begin`, any number of `add`, and then `end` or `fail`. Results come in the order of their choices.
    """

    @abstractmethod
    def whole(self, results: list[Completion], tokens: Sequence[Sequence[Token]] = ()) -> Json:
        """`tokens` has each choice's stream. Only they tell where each tool call came, and if one was cut off."""

    @abstractmethod
    def begin(self) -> bytes: ...

    @abstractmethod
    def add(self, choice: int, tokens: list[Token], result: Completion | None) -> bytes:
        """`result` is given with the choice's last token."""

    @abstractmethod
    def end(self, results: list[Completion]) -> bytes: ...

    @abstractmethod
    def fail(self, error: Exception) -> bytes: ...


@dataclass(frozen=True, kw_only=True)
class Generation:
    """A generation asks for `n` choices for each prompt. The first prompt's choices come first."""

    prompts: list[Any]
    n: int
    params: SamplingParams
    stream: bool
    make_writer: Callable[[ReplyContext], ReplyWriter]
