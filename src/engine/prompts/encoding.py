"""The prompt encoder turns text, token ids or a chat into the token ids that the engine runs."""

import bisect
import copy
import operator
from datetime import datetime
from typing import Any, NamedTuple

from ...errors import ContextTooLong, InvalidRequest
from ...models.tokenizers.tokenizer import Tokenizer
from ...params import SamplingParams
from ..images.marks import numbers_in
from ..images.parts import GivenImage
from ..images.placement import ImagePlacer, Shown, added_tokens
from ..scheduling.images import PromptImages
from .answer_start import AnswerStart
from .chats import ChatWriter, RenderedChat
from .intake import TOO_LONG
from .messages import Message
from .truncation import truncate

_SEAM_TOKENS = 256  # the most extra tokens that cutting a text can add, compared with tokenizing it whole
_PIECE_CHARACTERS = 2**18  # tokenizing takes 100 times a text's size in memory, so huge texts go in pieces


class Encoded(NamedTuple):
    ids: list[int]
    truncated: int = 0
    chat: RenderedChat | None = None
    images: PromptImages | None = None


class _Written(NamedTuple):
    """A chat's tokens before its images are given theirs. `length` counts those, and any that were skipped."""

    encoded: Encoded
    shown: list[Shown]
    length: int


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocabulary: int,
        max_context: int,
        reply_format: str | None,
        images: ImagePlacer | str,
    ) -> None:
        """If the engine takes no images, `images` is the reason."""
        self._images = images
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.max_context = max_context
        self.chats = ChatWriter(tokenizer, reply_format, "" if isinstance(images, str) else images.placeholder)
        self._answer_start = AnswerStart(self.chats)

    def limited(self, max_context: int | None) -> "PromptEncoder":
        if max_context is None:
            return self
        encoder = copy.copy(self)
        encoder.max_context = max_context
        return encoder

    def encode(
        self,
        prompt: str | list[Any],
        params: SamplingParams,
        tools: list[dict[str, Any]],
        now: datetime,
        must_fit: bool,
        to_answer: bool = False,
    ) -> Encoded:
        """With `to_answer`, a chat's tokens go on past any reasoning, to where the reply's answer begins."""
        # Without truncation, tokenizing can stop as soon as the prompt is known to be too long.
        give_up = must_fit and not params.truncate
        if isinstance(prompt, list) and isinstance(prompt[0], dict):
            encoded = self._chat(prompt, params, tools, now, give_up, to_answer)
        elif tools or params.continue_final_message:
            raise InvalidRequest("tools and continue_final_message need a list of messages as the prompt.")
        else:
            encoded = self._raw(prompt, params, give_up)
        if not encoded.ids:
            raise InvalidRequest("The prompt is empty, and this model has no token to begin a text with.")
        if must_fit:
            self.check_fits(len(encoded.ids), params)
            self.check_ids([max(encoded.ids)])
        return encoded

    def check_ids(self, ids: list[Any], what: str = "The prompt") -> list[int]:
        try:
            if bool in set(map(type, ids)):
                raise TypeError("a bool is no token")
            ids = list(map(operator.index, ids))
        except TypeError as error:
            raise InvalidRequest(f"{what} must hold only whole token ids ({error}).") from None
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocabulary:
                raise InvalidRequest(f"{what} has the token id {token}, outside the vocabulary of {self.vocabulary:,}.")
        return ids

    def check_fits(self, length: int, params: SamplingParams) -> None:
        least_output = 0 if params.max_tokens == 0 else 1
        if length + least_output > self.max_context:
            raise self._too_long(length)

    def _too_long(self, tokens: int, size: str = "") -> ContextTooLong:
        size = size or f"{tokens:,}"
        return ContextTooLong(
            f"{TOO_LONG}: it has {size} tokens, and max_context is {self.max_context:,} for prompt and output "
            "together. Shorten it, pass truncate=True, or give the engine more memory if the model takes a longer "
            "context.",
            tokens,
            self.max_context,
        )

    def _target(self, params: SamplingParams, length: int) -> int:
        """Returns the length to truncate to, which leaves room for max_tokens, or else for a quarter of the context."""
        if params.truncate and params.max_tokens is not None and params.max_tokens < self.max_context:
            return self.max_context - params.max_tokens
        if params.truncate and length >= self.max_context:
            return self.max_context - max(1, self.max_context // 4)
        return length

    def _tokens(self, text: str, give_up: bool) -> list[int]:
        _check_characters(text)
        if give_up and (start := self._start_past(text, self.max_context)):
            estimate = max(len(start), len(start) * len(text) // max(1, len(self.tokenizer.decode(start, False))))
            raise self._too_long(estimate, f"{len(text):,} characters, far more than {self.max_context:,}")
        return self.tokenizer.encode_shielded(text)

    def beginning(self, text: str, count: int) -> list[int]:
        """Tokenizes a text. A huge text is tokenized only until it is well past `count` tokens."""
        _check_characters(text)
        return self._start_past(text, count) or self.tokenizer.encode_shielded(text)

    def _start_past(self, text: str, count: int) -> list[int] | None:
        size = 8 * (count + _SEAM_TOKENS)
        while 2 * size < len(text):
            if len(tokens := self.tokenizer.encode_shielded(text[:size])) > count + _SEAM_TOKENS:
                return tokens
            size *= 4
        return None

    def _frame(self, ids: list[int]) -> list[int]:
        opening = self.tokenizer.opening
        return (ids if ids[: len(opening)] == opening else opening + ids) + self.tokenizer.closing

    def continuation(self, prompt: str | list[Any], encoded: Encoded, continuation: str | list[Any]) -> list[int]:
        """Tokenizes a continuation together with the prompt, or alone if joining them changes the prompt's tokens."""
        if not isinstance(continuation, str):
            return self.check_ids(continuation, "A continuation")
        if isinstance(prompt, str) and not encoded.truncated:
            joined = self._frame(self._tokens(prompt + continuation, give_up=True))
            if joined[: len(encoded.ids)] == encoded.ids:
                return self.check_ids(joined[len(encoded.ids) :])
        return self.check_ids(self._tokens(continuation, give_up=True))

    def _raw(self, prompt: str | list[Any], params: SamplingParams, give_up: bool) -> Encoded:
        if isinstance(prompt, str):
            ids, skipped = self._ending(prompt, params, give_up)
            ids = self._frame(ids)
            kept = len(self.tokenizer.opening)
        else:
            if give_up:  # checking millions of ids holds the GIL, once for each of `n` choices
                self.check_fits(len(prompt), params)
            ids = self.check_ids(prompt)
            kept = skipped = 0
        dropped = max(0, len(ids) - max(self._target(params, len(ids)), kept + 1))
        return Encoded(ids[:kept] + ids[kept + dropped :], dropped + skipped)

    def _ending(self, text: str, params: SamplingParams, give_up: bool) -> tuple[list[int], int]:
        """Tokenizes a text, skipping the start of a huge one that truncation would drop anyway.

        Returns the tokens, and the count of those skipped.
        """
        if not params.truncate or len(text) <= 2 * _PIECE_CHARACTERS:
            return self._tokens(text, give_up), 0
        starts, counts = [0], [0]  # each piece's offset, and the number of tokens before it
        while starts[-1] < len(text):
            start = starts[-1]
            end = start + _PIECE_CHARACTERS
            # Cut before a space, where few tokenizers merge the two sides.
            starts.append(max(text.rfind(" ", end - 4096, end), end - 4096) if end < len(text) else len(text))
            counts.append(counts[-1] + len(self._tokens(text[start : starts[-1]], give_up=False)))
        first = max(0, bisect.bisect_right(counts, counts[-1] - self.max_context - _SEAM_TOKENS) - 1)
        return self._tokens(text[starts[first] :], give_up=False), counts[first]

    def _chat(
        self,
        prompt: list[Any],
        params: SamplingParams,
        tools: list[dict[str, Any]],
        now: datetime,
        give_up: bool,
        to_answer: bool,
    ) -> Encoded:
        chat = self.chats.take(prompt, tools, params)
        if to_answer and not params.continue_final_message:
            # A template that has this switch skips the reasoning in the form that its model was trained on.
            chat = chat._replace(variables=chat.variables | {"enable_thinking": False})

        images = self._measure(chat.images, params, give_up) if chat.images else []

        def write(messages: list[Message]) -> _Written:
            rendered = self.chats.write(chat._replace(messages=messages), params.continue_final_message, now)
            text = rendered.text
            if to_answer and (rendered.reasoning or not params.continue_final_message):
                text = self._answer_start.after(rendered)
            shown: list[Shown] = []
            if images:
                _check_images_shown(messages, text)
                text, shown = self.image_placer().write(text, images)
            ids, skipped = self._ending(text, params, give_up)
            return _Written(
                Encoded(ids, 0, rendered._replace(text="")), shown, len(ids) + skipped + added_tokens(shown)
            )

        kept, shown, length = write(chat.messages)
        whole_length, target = length, self._target(params, length)
        if length > target:
            kept, shown, length = write(
                truncate(chat.messages, length, target, lambda messages: write(messages).length)
            )
        if length > len(kept.ids) + added_tokens(shown) or (give_up and length > self.max_context):
            raise self._too_long(length, f"{len(shown):,} images and {length:,}" if shown else "")
        if shown:
            ids, placed = self.image_placer().expand(kept.ids, shown)
            kept = kept._replace(ids=ids, images=placed)
        return kept._replace(truncated=whole_length - length)

    def _measure(self, images: list[GivenImage], params: SamplingParams, give_up: bool) -> list[Shown]:
        shown, tokens = [], 0
        for image in self.image_placer().measure(images, ascii((params.tenant, params.cache_salt))):
            shown.append(image)
            tokens += sum(image.layout.runs)
            if give_up and tokens > self.max_context:
                size = f"{len(images):,} images, of which the first {len(shown):,} take {tokens:,}"
                raise self._too_long(tokens * len(images) // len(shown), size)
        return shown

    def image_placer(self) -> ImagePlacer:
        if isinstance(self._images, str):
            raise InvalidRequest(f"This engine takes only text, and no image. {self._images}")
        return self._images


def _check_images_shown(messages: list[Message], rendered: str) -> None:
    shown = set(numbers_in(rendered))
    for message in messages:
        if not shown.issuperset(numbers_in(message["content"])):
            raise InvalidRequest(f"The chat template leaves out an image of a message with the role {message['role']}.")


def _check_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"The prompt has a lone surrogate at character {error.start:,}.") from None
