"""`score` and `classify`: bulk calls that score the continuations of one prompt."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..engine.prompts.intake import as_request, snapshot
from ..engine.requests.tasks import Scored, ScoreTask, Task
from ..errors import InvalidRequest
from ..params import Prompt, Request, SamplingParams, merge
from ..portable_math import exp
from ..results import Score
from .bulk import ResultStream
from .feed import Feed, TaskMaker
from .session import Session

_Options = SamplingParams | Mapping[str, Any] | None
SCORING_OPTIONS = {"max_tokens": 0, "min_tokens": 0, "prompt_logprobs": False}
LABEL_OPTIONS = {"max_reasoning_tokens": 0}  # labels are scored where the answer begins


class _Continuations(TaskMaker[Scored]):
    def __init__(self, continuations: Iterable[str | Sequence[int]]) -> None:
        self._continuations = []
        for index, each in enumerate(continuations):
            if not each:
                raise InvalidRequest(f"Continuation {index} is empty.")
            self._continuations.append(snapshot(each)[0])

    def task(self, request: Request, params: SamplingParams, index: int) -> Task[Scored]:
        return ScoreTask(prompt=request.prompt, params=params, index=index, continuation=self._continuations[index])


async def score(
    session: Session, prompt: Prompt, continuations: Iterable[str | Sequence[int]], *options: _Options
) -> list[Score]:
    if isinstance(continuations, str) or not isinstance(continuations, Iterable):
        raise InvalidRequest("score() takes a list of continuations. Put a single one in a list.")
    return [each.score for each in await _after_prompt(session, prompt, continuations, *options)]


async def _after_prompt(
    session: Session, prompt: Prompt, continuations: Iterable[str | Sequence[int]], *options: _Options
) -> list[Scored]:
    request = as_request(prompt)
    shared = snapshot(request.prompt)[0]  # so that each of its images is copied and read once
    pairs = [(shared, ending) for ending in continuations]
    return await score_pairs(session, pairs, merge({"priority": 0}, request.params, *options))


async def score_pairs(
    session: Session, pairs: Sequence[tuple[Any, str | Sequence[int]]], params: SamplingParams, progress: bool = False
) -> list[Scored]:
    """Each pair is a prompt and its continuation. All are scored on one set of weights."""
    maker = _Continuations(continuation for _, continuation in pairs)
    feed = Feed(session, merge(params, SCORING_OPTIONS), maker, ordered=True, holds_weights=True)
    results = ResultStream(feed, [Request(prompt) for prompt, _ in pairs], on_error="raise", progress=progress)
    return await results.read_all()


async def classify(session: Session, prompt: Prompt, labels: Iterable[str], *options: _Options) -> dict[str, float]:
    names = label_names(labels)
    scored = await _after_prompt(session, prompt, names, *options, LABEL_OPTIONS)
    return dict(sorted(zip(names, probabilities(scored)), key=lambda pair: -pair[1]))


def label_names(labels: Iterable[str]) -> list[str]:
    names = [] if isinstance(labels, str) or not isinstance(labels, Iterable) else list(labels)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise InvalidRequest("Give a list of labels, each a string that is not empty.")
    if len(set(names)) < len(names):
        raise InvalidRequest("Two of the labels are the same.")
    return names


def probabilities(labels: list[Scored]) -> list[float]:
    total = math.fsum(weights := _weights(labels))
    return [weight / total for weight in weights]


def _weights(labels: list[Scored]) -> list[float]:
    """Returns each label's probability, up to a common factor.

    The probability of the tokens of "1" includes that of going on to "10". A reply counts only toward the longest
    label that it begins with.
    """
    best = max(label.score.logprob for label in labels)
    whole = [exp(label.score.logprob - best) for label in labels]
    own = list(whole)
    starts: list[int] = []  # the labels that begin the current one, shortest first
    for index in sorted(range(len(labels)), key=lambda index: labels[index].token_ids):
        ids = labels[index].token_ids
        while starts and not _begins(labels[starts[-1]].token_ids, ids):
            starts.pop()
        if starts:
            own[starts[-1]] -= whole[index]
        starts.append(index)
    return [max(weight, 0.0) for weight in own]


def _begins(start: tuple[int, ...], ids: tuple[int, ...]) -> bool:
    return len(start) < len(ids) and ids[: len(start)] == start
