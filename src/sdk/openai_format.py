"""OpenAI's request and response bodies, for the in-process client and for batch files."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any

from ..errors import ContextTooLong, EngineClosed, EngineOverloaded, InvalidRequest, RequestTimeout
from ..params import SamplingParams
from ..results import Completion, Token, openai_tool_call

if TYPE_CHECKING:
    from ..models.tokenizers.tokenizer import Tokenizer

MAX_CHOICES = 4096
_RENAMED = {"max_completion_tokens": "max_tokens", "chat_template_kwargs": "template_kwargs"}
# They say how OpenAI's service should treat a request, not what the answer is.
_IGNORED = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "reasoning_effort", "verbosity"),
)
_ERRORS = (
    (ContextTooLong, 400, "invalid_request_error", "context_length_exceeded"),
    (InvalidRequest, 400, "invalid_request_error", "invalid_request"),
    (RequestTimeout, 408, "timeout_error", "timeout"),
    (EngineOverloaded, 429, "rate_limit_error", "rate_limit_exceeded"),
    (EngineClosed, 503, "server_error", "engine_closed"),
    (Exception, 500, "server_error", "request_failed"),
)


def error_body(error: Exception) -> tuple[int, dict[str, Any]]:
    status, kind, code = next(entry[1:] for entry in _ERRORS if isinstance(error, entry[0]))
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    raise InvalidRequest('response_format must have the type "text", "json_object", or "json_schema" with a schema.')


class Call:
    """One request to chat or text completions, and the bodies that answer it."""

    def __init__(self, path: str, body: Any) -> None:
        if not path.endswith("/completions") or not isinstance(body, dict):
            raise InvalidRequest(
                f"Expected a JSON body for /v1/chat/completions or /v1/completions, not for {path[:80]}."
            )
        options: dict[Any, Any] = {
            _RENAMED.get(name, name): value
            for name, value in body.items()
            if value is not None and name not in _IGNORED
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
        self.params = SamplingParams(**options)
        self._progress: dict[int, tuple[int, int]] = {}  # of each streamed choice, in tool calls and characters

    def answer_as(self, model: str, tokenizer: "Tokenizer", identity: str, created: int) -> None:
        self._tokenizer = tokenizer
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
            ids = result.token_ids
            logprobs = list[float | None](result.logprobs or ())
            tops = list[dict[int, float] | None](result.top_logprobs or ()) or [None] * len(ids)
            choice: dict[str, Any] = {"index": index, "finish_reason": result.finish_reason}
            if self.chat:
                choice["message"] = result.message | {"content": result.text or (None if result.tool_calls else "")}
            elif self.echo:
                choice["text"] = self._tokenizer.decode(result.prompt_token_ids) + result.text
                ids = result.prompt_token_ids + ids
                logprobs = [*(result.prompt_logprobs or ()), *logprobs]
                tops = [*[None] * len(result.prompt_token_ids), *tops]
            else:
                choice["text"] = result.text
            choices.append(choice | {"logprobs": self._logprobs(ids, logprobs, tops, 0)})
        return self._body("chat.completion", choices) | {"usage": self._usage(results)}

    def chunk(self, index: int, token: Token, finish_reason: str | None) -> dict[str, Any]:
        first, (calls, characters) = index not in self._progress, self._progress.get(index, (0, 0))
        self._progress[index] = calls + len(token.tool_calls), characters + len(token.text)
        logprobs = (
            None
            if token.logprob is None
            else self._logprobs([token.id], [token.logprob], [token.top_logprobs], characters)
        )
        delta = {
            "role": first and "assistant",
            "content": token.text,
            "reasoning_content": token.reasoning,
            "tool_calls": [{"index": calls + i, **openai_tool_call(call)} for i, call in enumerate(token.tool_calls)],
        }
        content = (
            {"delta": {name: value for name, value in delta.items() if value}} if self.chat else {"text": token.text}
        )
        return self._body(
            "chat.completion.chunk", [{"index": index, "finish_reason": finish_reason, "logprobs": logprobs, **content}]
        )

    def usage_chunk(self, results: list[Completion]) -> dict[str, Any]:
        return self._body("chat.completion.chunk", []) | {"usage": self._usage(results)}

    def _logprobs(
        self, ids: list[int], logprobs: list[float | None], tops: list[dict[int, float] | None], offset: int
    ) -> dict[str, Any] | None:
        if not (self.params.logprobs or self.params.top_logprobs):
            return None
        spell = self._tokenizer.spell

        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            text = spell(token)
            return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

        if self.chat:
            ranked = [[entry(*each) for each in (top or {}).items()] for top in tops]
            return {"content": [entry(*each) | {"top_logprobs": top} for each, top in zip(zip(ids, logprobs), ranked)]}
        texts = list(map(spell, ids))
        return {
            "tokens": texts,
            "token_logprobs": logprobs,
            "top_logprobs": [top and {spell(token): value for token, value in top.items()} for top in tops],
            "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
        }
