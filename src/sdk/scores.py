"""`score` and `classify`: bulk calls that weigh the continuations of one prompt."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..engine.prompts.intake import as_request, snapshot
from ..engine.tickets import Ticket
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
    endings = list(continuations)
    tickets: list[Ticket] = []

    def amend(ticket: Ticket) -> None:
        if not (ending := endings[len(tickets)]):
            raise InvalidRequest(f"Continuation {len(tickets)} is empty.")
        ticket.continuation = snapshot(ending)[0]
        tickets.append(ticket)

    feed = Feed(session, merge({"priority": 0}, request.params, *options, _FIXED), None, amend)
    scores: list[Score] = []
    async for result in CompletionStream(
        feed, [Request(request.prompt)] * len(endings), ordered=True, on_error="raise"
    ):
        logprobs = [value for value in result.prompt_logprobs or () if value is not None]
        scores.append(Score(logprob=sum(logprobs), tokens=len(logprobs), is_greedy=tickets[len(scores)].greedy))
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
