"""A model class for lm-eval. It tokenizes and cuts texts as lm-eval's transformers back end does."""

from datetime import datetime
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

from ...errors import InvalidConfig, InvalidRequest
from ...models.tokenizers.chat import ChatTemplate
from ...params import Request, SamplingParams
from ...progress import on_terminal
from ..blocking import BlockingStream, Engine
from ..bulk import CompletionStream
from ..engine import AsyncEngine
from ..feed import Feed, TaskMaker
from ..scores import score_pairs
from ..waiting import run_blocking

_Tokens = list[int]


@register_model("headrace")
class HeadraceLM(TemplateLM):
    """`pretrained` is a model, or an engine that is running. Other keywords are engine options."""

    def __init__(
        self,
        pretrained: str | Engine | AsyncEngine,
        *,
        adapter: str | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        seed: int = 1234,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: object = None,  # lm-eval passes these two, and the engine has no use for them
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if enable_thinking and think_end_token is None:
            raise InvalidConfig('enable_thinking needs think_end_token, such as "</think>", to find the answer.')
        if not isinstance(pretrained, Engine | AsyncEngine):
            pretrained = Engine(pretrained, **_usable(options))
            pretrained.start()
        self.engine = pretrained
        self._session = pretrained.session.view(blocking=True)
        self._tokenizer = run_blocking(self._session.model_info()).tokenizer
        self._template = ChatTemplate(self._tokenizer)
        self._params = SamplingParams(adapter=adapter, seed=seed)
        self._variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._variables["enable_thinking"] = enable_thinking
        is_id = str(think_end_token).isdigit()
        self._think_end = self._spelling(int(think_end_token or 0)) if is_id else str(think_end_token or "")
        self._adds_special = add_bos_token is not False
        self.max_length = min(max_length or pretrained.plan.max_context, pretrained.plan.max_context)
        self.max_gen_toks = max_gen_toks

    @property
    def eot_token_id(self) -> int | None:
        return self._tokenizer.eos

    @property
    def prefix_token_id(self) -> int | None:
        begin: int | None = self._tokenizer.fast.token_to_id(self._tokenizer.named.get("bos_token", ""))
        return self.eot_token_id if begin is None else begin

    @property
    def tokenizer_name(self) -> str:
        return self.engine.model.replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._template.source(with_tools=False) if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        return self._template.render(chat_history, None, not add_generation_prompt, datetime.now(), self._variables)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: object) -> _Tokens:
        tokenizer = self._tokenizer
        tokens = tokenizer.encode(string)
        if add_special_tokens is None:
            add_special_tokens = self._adds_special and tokens[:1] != [self.prefix_token_id]
        return tokenizer.opening + tokens + tokenizer.closing if add_special_tokens else tokens

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, _Tokens, _Tokens]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = []
        for _, context, ending in requests:
            if len(ending) > self.max_length:
                raise InvalidRequest(
                    f"A continuation has {len(ending):,} tokens, and max_length is {self.max_length:,}."
                )
            pairs.append((context[-(self.max_length + 1 - len(ending)) :], ending))
        # Requests with the same context run together, so that the prefix cache serves them.
        order = sorted(range(len(pairs)), key=lambda index: pairs[index][0])
        shows = on_terminal() and not disable_tqdm
        scores = run_blocking(score_pairs(self._session, [pairs[index] for index in order], self._params, shows))
        by_index = {index: each.score for index, each in zip(order, scores)}
        results = [(by_index[index].logprob, by_index[index].is_greedy) for index in range(len(pairs))]
        for (key, _, _), result in zip(requests, results):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        owners: list[int] = []
        windows: list[Any] = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, context_len=1):
                owners.append(index)
                windows.append((None, *utils.make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        for index, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows, disable_tqdm)):
            totals[index] += logprob
        for request, total in zip(requests, totals):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts = [self._request(*request.args) for request in requests]
        feed = Feed[Any](self._session, self._params, TaskMaker(), ordered=True)
        results = CompletionStream(feed, prompts, on_error="raise", progress=on_terminal() and not disable_tqdm)
        texts = [self._answer(result.text, until=result.metadata) for result in BlockingStream(results)]
        for request, text in zip(requests, texts):
            self.cache_hook.add_partial("generate_until", request.args, text)
        return texts

    def _request(self, context: str, given: dict[str, Any]) -> Request:
        options: dict[str, Any] = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        most = options.pop("max_gen_toks")
        end = None if self.eot_token_id is None else self._spelling(self.eot_token_id)
        stop = until = [text for text in handle_stop_sequences(options.pop("until"), end) if text]
        if self._think_end:
            # The task's stop strings also occur in reasoning, so `_answer` applies them once that is over.
            stop = [text for text in until if text in self._special_in(text) and text != self._think_end]
            options["skip_special_tokens"] = False
        if most >= self.max_length:
            raise InvalidRequest(f"max_gen_toks={most:,} leaves no room for a prompt in {self.max_length:,} tokens.")
        if not options.pop("do_sample"):
            options["temperature"] = 0
        tokens = self.tok_encode(context)[most - self.max_length :] or [self.prefix_token_id or 0]
        return Request(tokens, SamplingParams(**{**options, "max_tokens": most, "stop": stop}), metadata=until)

    def _answer(self, text: str, until: list[str]) -> str:
        if self._think_end:
            text = postprocess_generated_text(text, until, self._think_end)
            for special in self._special_in(text):
                text = text.replace(special, "")
        return text

    def _special_in(self, text: str) -> list[str]:
        return [each for each, token in self._tokenizer.added_in(text).items() if token in self._tokenizer.special]

    def _spelling(self, token: int) -> str:
        return self._tokenizer.decode([token], skip_special_tokens=False)


def _usable(options: dict[str, Any]) -> dict[str, Any]:
    """lm-eval asks for "cuda:0" by default. Like its transformers back end, we ignore that where there is no GPU."""
    import torch

    lacks_it = str(options.get("device")).startswith("cuda") and not torch.cuda.is_available()
    return options | {"device": None} if lacks_it else options
