"""Turns a text to embed, or a pair to score, into a job."""

import weakref

from ...errors import ContextTooLong, InvalidRequest
from ...kernels.step import NO_SECOND_PART
from ...models.pooling import Pooling
from ..jobs.pooling import PoolingJob
from ..requests.tasks import Pooled, PoolTask, Query
from ..requests.ticket import Ticket
from .encoding import PromptEncoder
from .text_template import TextTemplate


class PairFrame:
    """The special tokens that the tokenizer puts before, between and after two texts."""

    def __init__(self, encoder: PromptEncoder) -> None:
        fast = encoder.tokenizer.fast
        framed = fast.encode("a", "a")
        size = len(encoder.tokenizer.encode("a"))
        first, second = [at for at, special in enumerate(framed.special_tokens_mask) if not special][::size]
        self.opening: list[int] = framed.ids[:first]
        self.middle: list[int] = framed.ids[first + size : second]
        self.closing: list[int] = framed.ids[second + size :]
        self.size = len(framed.ids) - 2 * size
        # How far past the first text the second part begins, if the model tells them apart.
        self.second_part = framed.type_ids.index(1) - first - size if 1 in framed.type_ids else None


class TextPreparer:
    def __init__(self, encoder: PromptEncoder, pooling: Pooling, is_encoder: bool) -> None:
        self.pooling = pooling
        self._encoder = encoder
        self._is_encoder = is_encoder
        # An encoder's context follows from its pooling already, unless the user has set it.
        self._longest = encoder.max_context
        if pooling.longest and not is_encoder:
            self._longest = min(pooling.longest, encoder.max_context)
        self._template = TextTemplate(encoder, pooling, pooling.messages) if pooling.messages else None
        self._pair = PairFrame(encoder) if pooling.task == "rerank" and not self._template else None
        self._queries: weakref.WeakKeyDictionary[Query, list[int]] = weakref.WeakKeyDictionary()

    def prompt_named(self, name: str | None) -> str:
        pooling = self.pooling
        if name is not None and (not isinstance(name, str) or name not in pooling.prompts):
            known = f"Its prompts are {', '.join(map(repr, pooling.prompts))}." if pooling.prompts else "It has none."
            raise InvalidRequest(f"The model has no prompt named {name!r}. {known}")
        prompt = pooling.prompts.get(name or pooling.default_prompt or "", "")
        if prompt and not pooling.pools_prompt and pooling.mode != "last":
            raise InvalidRequest("This model leaves its prompts out of its pooling, which headrace does not implement.")
        return prompt

    def prepare(self, ticket: Ticket[Pooled], task: PoolTask) -> PoolingJob:
        second_part = NO_SECOND_PART
        if task.query is not None and not isinstance(task.prompt, str):
            raise InvalidRequest(f"Document {task.index or 0:,} must be a string.")
        if self._template and isinstance(task.prompt, str):
            texts = [task.prompt] if task.query is None else [task.query.text, task.prompt]
            ids, length = self._template.encode(task.prefix, texts, self._longest)
        elif self._pair and task.query is not None:
            pair = self._pair
            if task.query not in self._queries:
                self._queries[task.query] = self._tokens(task.prefix + task.query.text)
            query, document = self._queries[task.query], self._tokens(task.prompt)
            length = len(query) + len(document) + pair.size
            kept = _kept_lengths(len(query), len(document), max(0, self._longest - pair.size))
            ids = pair.opening + query[: kept[0]] + pair.middle + document[: kept[1]] + pair.closing
            if pair.second_part is not None:
                second_part = len(pair.opening) + kept[0] + pair.second_part
        elif isinstance(task.prompt, str):
            tokenizer = self._encoder.tokenizer
            tokens, frame = (
                self._tokens(task.prefix + task.prompt),
                len(tokenizer.opening + tokenizer.closing),
            )
            length = len(tokens) + frame
            ids = tokenizer.opening + tokens[: max(0, self._longest - frame)] + tokenizer.closing
        else:
            length = len(task.prompt)
            ids = self._framed(task.prompt)
        if len(ids) > self._longest or (length > len(ids) and not task.params.truncate):
            together = "" if task.query is None else " with the query"
            raise ContextTooLong(
                f"Text {task.index or 0:,} has {length:,} tokens or more{together}, "
                f"and the model takes {self._longest:,}. Split it, or pass truncate=True to keep its start.",
                length,
                self._longest,
            )
        if not ids:
            raise InvalidRequest(f"Text {task.index or 0:,} is empty, and this model adds no token to a text.")
        sequence = ticket.sequence(self._encoder.check_ids(ids, "A text"), len(ids))
        sequence.indivisible = self._is_encoder
        sequence.second_part = second_part
        return PoolingJob(ticket, sequence, length - len(ids))

    def _framed(self, ids: list[int]) -> list[int]:
        """Some clients send another tokenizer's ids unasked, and those would give a vector that means nothing."""
        opening, closing = self._encoder.tokenizer.opening, self._encoder.tokenizer.closing
        if ids[: len(opening)] != opening or ids[len(ids) - len(closing) :] != closing:
            raise InvalidRequest(
                "These token ids don't begin and end as this model's do. Send text. LangChain's OpenAIEmbeddings "
                "does so with check_embedding_ctx_length=False."
            )
        return ids[: min(len(ids), self._longest) - len(closing)] + closing

    def _tokens(self, text: str) -> list[int]:
        return self._encoder.beginning(text.lower() if self.pooling.lowercase else text, self._longest)


def _kept_lengths(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text loses tokens first. If both must, it keeps the odd one."""
    if first > second:
        return _kept_lengths(second, first, room)[::-1]
    kept = min(first, room // 2)
    return kept, min(second, room - kept)
