"""`score` and `classify`: bulk calls that weigh the continuations of one prompt."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..engine.prompts.intake import as_request, snapshot
from ..engine.requests.ticket import Ticket
from ..errors import InvalidRequest
from ..params import Prompt, Request, SamplingParams, merge
from ..results import Score
from .bulk import CompletionStream
from .feed import Feed
from .session import Session

_Options = SamplingParams | Mapping[str, Any] | None
_FIXED = {"max_tokens": 0, "min_tokens": 0, "prompt_logprobs": False}


async def score(
    session: Session, prompt: Prompt, continuations: Iterable[str | Sequence[int]], *options: _Options
) -> list[Score]:
    if isinstance(continuations, str) or not isinstance(continuations, Iterable):
        raise InvalidRequest("score() takes a list of continuations. Put a single one in a list.")
    request = as_request(prompt)
    pairs = [(request.prompt, ending) for ending in continuations]
    return await score_pairs(session, pairs, merge({"priority": 0}, request.params, *options))


async def score_pairs(
    session: Session, pairs: Sequence[tuple[Any, str | Sequence[int]]], params: SamplingParams, progress: bool = False
) -> list[Score]:
    """Each is a prompt and its continuation."""
    tickets: dict[int | None, Ticket] = {}

    def amend(ticket: Ticket) -> None:
        if not (ending := pairs[ticket.place][1]):
            raise InvalidRequest(f"Continuation {ticket.place} is empty.")
        ticket.continuation = snapshot(ending)[0]
        tickets[ticket.index] = ticket

    feed, prompts = Feed(session, merge(params, _FIXED), None, amend), [Request(prompt) for prompt, _ in pairs]
    scores: list[Score] = []
    async for result in CompletionStream(feed, prompts, ordered=True, on_error="raise", progress=progress):
        logprobs = [value for value in result.prompt_logprobs or () if value is not None]
        scores.append(Score(logprob=sum(logprobs), tokens=len(logprobs), is_greedy=tickets.pop(result.index).greedy))
    return scores


async def classify(session: Session, prompt: Prompt, labels: Iterable[str], *options: _Options) -> dict[str, float]:
    names = [] if isinstance(labels, str) or not isinstance(labels, Iterable) else list(labels)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise InvalidRequest("classify() takes a list of labels, each a string that is not empty.")
    if len(set(names)) < len(names):
        raise InvalidRequest("Two of the labels are the same.")
    logprobs = [each.logprob for each in await score(session, prompt, names, *options)]
    best = max(logprobs)
    weights = [math.exp(logprob - best) for logprob in logprobs]
    total = math.fsum(weights)
    return {name: weight / total for name, weight in sorted(zip(names, weights), key=lambda pair: -pair[1])}
