"""This module reads the bodies of /tokenize and /detokenize, which have vLLM's form."""

from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from ...errors import InvalidRequest
from ...params import SamplingParams
from .bodies import Json
from .openai.completions_input import read_chat_completion
from .openai.fields import split_fields


class _TokenizeBody(Struct):
    """With messages, any field that is not declared here is read as a chat completion's."""

    prompt: str | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    return_token_strs: bool = False


class _DetokenizeBody(Struct):
    tokens: list[Annotated[int, Meta(ge=0)]]


class Tokenizing(NamedTuple):
    prompt: Any
    params: SamplingParams
    is_bare: bool  # a text, without the special tokens that the tokenizer puts around it
    with_spellings: bool


def read_tokenize(body: Json) -> Tokenizing:
    fields, chat = split_fields(body, _TokenizeBody, {})
    if (fields.prompt is None) == ("messages" not in chat):
        raise InvalidRequest("Give either prompt or messages.")
    if fields.prompt is not None:
        return Tokenizing(
            fields.prompt, SamplingParams(**chat), fields.add_special_tokens is False, fields.return_token_strs
        )
    if fields.add_special_tokens or (fields.add_generation_prompt is False and not chat.get("continue_final_message")):
        raise InvalidRequest(
            "A chat is tokenized as it would run: with its generation prompt unless continue_final_message is set, and "
            "with only the special tokens that its template writes."
        )
    generation = read_chat_completion(chat)
    return Tokenizing(generation.prompts[0], generation.params, False, fields.return_token_strs)


def read_detokenize(body: Json) -> list[int]:
    return split_fields(body, _DetokenizeBody, {})[0].tokens
