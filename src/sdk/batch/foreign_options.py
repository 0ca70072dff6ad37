"""Finds the fields of a request row that other engines take for options, since ignoring one changes the answer."""

from collections.abc import Container, Mapping
from typing import Any

from ...errors import InvalidRequest
from ...params import FILE_OPTIONS
from .columns import column_key

# These come from OpenAI, Anthropic, Gemini, vLLM, SGLang, Ollama, llama.cpp and transformers.
_CURES = {
    "max_completion_tokens max_new_tokens max_output_tokens max_tokens_to_sample max_gen_len max_token n_predict "
    "num_predict": "Name it max_tokens",
    "min_new_tokens": "Name it min_tokens",
    "stop_sequences stop_strings": "Name it stop",
    "repeat_penalty": "Name it repetition_penalty",
    "do_sample": "Give a temperature, which is 0 for greedy decoding",
    "response_format guided_json json_schema structured_outputs": "Give the JSON Schema as schema",
    "guided_regex": "Name it regex",
    "guided_choice": "Name it choices",
    "guided_grammar": "Name it grammar",
    "chat_template_kwargs": "Name it template_kwargs",
    "enable_thinking reasoning_effort": "Put it in template_kwargs",
    "sampling_params generation_config generation_kwargs gen_kwargs extra_body": "Put its options under options",
    "system system_prompt system_instruction": "Make it the first of the row's messages",
    "n best_of num_return_sequences num_beams": "Give n (--n) to the whole job",
    "image images image_url multi_modal_data": "Name the field that holds the images with --image-column",
}
USUAL_DATA = {"n", "image", "images", "image_url"}  # tables often have these columns, and number their rows in n
_SINGLE_REPLY = ("n", "best_of", "num_return_sequences", "num_beams")


def _squeezed(name: str) -> str:
    """Gives max_tokens, maxTokens and max-tokens one spelling."""
    return column_key(name).replace("_", "").replace("-", "")


_BY_SPELLING = {_squeezed(name): f"Name it {name}" for name in FILE_OPTIONS} | {
    _squeezed(name): cure for names, cure in _CURES.items() for name in names.split()
}


def refuse_foreign_options(columns: Mapping[str, Any], data: Container[str]) -> None:
    """`data` has the keys of the fields that the job is known to treat as data."""
    for name, value in columns.items():
        key = column_key(name)
        if key in FILE_OPTIONS or key in data or value in (None, "", [], {}):
            continue
        if key in _SINGLE_REPLY and not (isinstance(value, int) and value > 1):
            continue
        if cure := _BY_SPELLING.get(_squeezed(name)):
            raise InvalidRequest(
                f"has {name!r}, which is not an option in headrace. {cure}. If it is data, list it in --keep-columns, "
                "or name the prompt's field with --column"
            )
