"""The bodies of chat and text completions, which batch files hold too."""

import codecs
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from ...errors import InvalidRequest
from ...params import SamplingParams
from ...results import Completion, Token, ToolCallDelta

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer

MAX_CHOICES = 4096
_LEAST_LOGPROB = -9999.0  # as OpenAI's API has it, since JSON has no infinity
_RENAMED = {"max_completion_tokens": "max_tokens", "chat_template_kwargs": "template_kwargs"}
# They say how OpenAI's service should treat a request, not what the answer is.
IGNORED = (
    "model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key",
    "prompt_cache_retention", "verbosity", "prediction",
)  # fmt: skip


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
        case {"type": "json_schema", "json_schema": dict()}:
            return {"type": "object"}
    raise InvalidRequest('response_format must have the type "text", "json_object", or "json_schema" with a schema.')


def _translate(options: dict[str, Any]) -> dict[str, Any]:
    """Those of OpenAI's options that mean the same as ours, but are spelled otherwise."""
    if options.pop("modalities", ["text"]) != ["text"]:
        raise InvalidRequest('The only modalities that this engine writes are ["text"].')
    if options.get("top_p") == 0:  # only the likeliest token
        options |= {"top_p": None, "top_k": 1}
    if "functions" in options:
        options |= {"tools": options.pop("functions"), "parallel_tool_calls": False}
    if "function_call" in options:
        options["tool_choice"] = options.pop("function_call")
    if (effort := options.pop("reasoning_effort", None)) and isinstance(options.get("template_kwargs", {}), dict):
        # gpt-oss has three levels, and most other templates a switch.
        level = {"none": "low", "minimal": "low", "xhigh": "high"}.get(str(effort), effort)
        variables = {"reasoning_effort": level, "enable_thinking": effort != "none"}
        options["template_kwargs"] = variables | options.get("template_kwargs", {})
    return options


class _Scored(NamedTuple):
    ids: list[int]
    logprobs: list[float | None]
    tops: list[dict[int, float] | None]


class _Progress:
    """Counts the characters of a text, as its tokens' bytes come."""

    def __init__(self) -> None:
        self._characters = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, spelled: bytes) -> int:
        """Returns where the token begins."""
        start = self._characters
        self._characters += len(self._decoder.decode(spelled))
        return start


class Call:
    """One request to chat or text completions, and the bodies that answer it."""

    def __init__(self, path: str, body: Any) -> None:
        if not path.endswith("/completions") or not isinstance(body, dict):
            raise InvalidRequest(
                f"Expected a JSON body for /v1/chat/completions or /v1/completions, not for {path[:80]}."
            )
        options: dict[Any, Any] = {
            _RENAMED.get(name, name): value for name, value in body.items() if value is not None and name not in IGNORED
        }
        self.chat = path.endswith("/chat/completions")
        self.n = options.pop("n", 1)
        self.streams = bool(options.pop("stream", False))
        self.echo = bool(options.pop("echo", False))
        stream_options = options.pop("stream_options", {})
        self.streams_usage = isinstance(stream_options, dict) and bool(stream_options.get("include_usage"))
        prompt = options.pop("messages" if self.chat else "prompt", None)
        if prompt is None or (self.chat and not isinstance(prompt, list)):
            raise InvalidRequest(f"The request needs {'a list of messages' if self.chat else 'a prompt'}.")
        several = not self.chat and isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        self.prompts: list[Any] = prompt if several else [prompt]
        if type(self.n) is not int or not 1 <= self.n * len(self.prompts) <= MAX_CHOICES:
            raise InvalidRequest(f"n must be a whole number, for 1 to {MAX_CHOICES:,} choices in all.")
        if options.pop("best_of", self.n) != self.n or (self.echo and (self.streams or self.chat)):
            raise InvalidRequest("best_of is not supported, and echo only for text completions that are not streamed.")
        if "response_format" in options and (schema := _schema(options.pop("response_format"))) is not None:
            options["schema"] = schema
        if not self.chat:
            options.setdefault("max_tokens", 16)
            if "logprobs" in options:
                options |= {"logprobs": True, "top_logprobs": options["logprobs"], "prompt_logprobs": self.echo}
        self._has_functions = "functions" in options
        self.params = SamplingParams(**_translate(options))
        self._progress: dict[int, _Progress] = {}  # of each streamed choice

    def answer_as(self, model: str, tokenizer: "Tokenizer", identity: str, created: int) -> None:
        self._tokenizer = tokenizer
        self._spell = functools.cache(tokenizer.spell)
        self._header = {"id": f"{'chatcmpl' if self.chat else 'cmpl'}-{identity}", "created": created, "model": model}

    def _body(self, chat_object: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {**self._header, "object": chat_object if self.chat else "text_completion", "choices": choices}

    def _usage(self, results: list[Completion]) -> dict[str, Any]:
        prompts = [result.usage for result in results[:: self.n]]
        read, written = sum(each.prompt_tokens for each in prompts), sum(len(each.token_ids) for each in results)
        cached = {"cached_tokens": sum(each.cached_tokens for each in prompts)}
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": cached,
        }

    def response(self, results: list[Completion]) -> dict[str, Any]:
        choices = []
        for index, result in enumerate(results):
            scored = _Scored(result.token_ids, [*(result.logprobs or ())], [*(result.top_logprobs or ())])
            choice: dict[str, Any] = {"index": index, "finish_reason": self._finish_reason(result.finish_reason)}
            if self.chat:
                choice["message"] = self._message(result)
                if _ends_with_its_end_token(result):
                    scored = _Scored(*(part[:-1] for part in scored))  # type: ignore[arg-type]
            elif self.echo:
                choice["text"] = self._tokenizer.decode(result.prompt_token_ids) + result.text
                scored = _Scored(
                    result.prompt_token_ids + scored.ids,
                    [*(result.prompt_logprobs or ()), *scored.logprobs],
                    [*(result.prompt_top_logprobs or ()), *scored.tops],
                )
            else:
                choice["text"] = result.text
            choices.append(choice | {"logprobs": self._logprobs(scored, _Progress())})
        return self._body("chat.completion", choices) | {"usage": self._usage(results)}

    def _finish_reason(self, reason: str | None) -> str | None:
        return "function_call" if reason == "tool_calls" and self._has_functions else reason

    def _message(self, result: Completion) -> dict[str, Any]:
        message = result.message
        if result.tool_calls and not result.text:
            message["content"] = None
        if result.tool_calls and self._has_functions:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        return message

    def chunk(self, index: int, token: Token, finish_reason: str | None) -> dict[str, Any]:
        delta: dict[str, Any] = {} if index in self._progress else {"role": "assistant", "content": ""}
        progress = self._progress.setdefault(index, _Progress())
        choice: dict[str, Any] = {"index": index, "finish_reason": self._finish_reason(finish_reason), "logprobs": None}
        is_end_token = finish_reason in ("stop", "tool_calls") and token.id in self._tokenizer.special
        if token.logprob is not None and not (self.chat and is_end_token):
            choice["logprobs"] = self._logprobs(_Scored([token.id], [token.logprob], [token.top_logprobs]), progress)
        if not self.chat:
            return self._body("text_completion", [choice | {"text": token.text}])
        calls = list(map(_call_delta, token.tool_call_deltas))
        parts = {"content": token.text, "reasoning_content": token.reasoning}
        delta |= {name: text for name, text in parts.items() if text}
        if calls:
            delta |= {"function_call": calls[0]["function"]} if self._has_functions else {"tool_calls": calls}
        return self._body("chat.completion.chunk", [choice | {"delta": delta}])

    def usage_chunk(self, results: list[Completion]) -> dict[str, Any]:
        return self._body("chat.completion.chunk", []) | {"usage": self._usage(results)}

    def _logprobs(self, scored: _Scored, progress: _Progress) -> dict[str, Any] | None:
        if not (self.params.logprobs or self.params.top_logprobs):
            return None
        spell = self._spell
        tops = scored.tops or [None] * len(scored.ids)

        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {"token": _shown(spell(token)), "logprob": _finite(logprob), "bytes": list(spell(token))}

        if self.chat:
            content = [
                entry(token, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
                for token, logprob, top in zip(scored.ids, scored.logprobs, tops)
            ]
            return {"content": content}
        special = self._tokenizer.special
        return {
            "tokens": [_shown(spell(token), "bytes:") for token in scored.ids],
            "token_logprobs": list(map(_finite, scored.logprobs)),
            "top_logprobs": [
                top and {_shown(spell(token), "bytes:"): _finite(value) for token, value in top.items()} for top in tops
            ],
            "text_offset": [progress.advance(b"" if token in special else spell(token)) for token in scored.ids],
        }


def _ends_with_its_end_token(result: Completion) -> bool:
    return result.token_ids[-1:] == [result.stop_reason]


def _finite(logprob: float | None) -> float | None:
    return logprob and max(logprob, _LEAST_LOGPROB)


def _shown(spelled: bytes, prefix: str = "") -> str:
    try:
        return spelled.decode()
    except UnicodeDecodeError:
        return prefix + "".join(f"\\x{byte:02x}" for byte in spelled)


def _call_delta(delta: ToolCallDelta) -> dict[str, Any]:
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}
