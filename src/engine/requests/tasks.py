"""What a request asks for, and the result that it gets. There is one frozen task for each kind of job."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from ...params import SamplingParams
from ...results import Completion, Score, Timings, Usage

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray


class Scored(msgspec.Struct, kw_only=True):
    score: Score
    token_ids: tuple[int, ...] = ()  # the continuation's
    usage: Usage = msgspec.field(default_factory=Usage)
    error: Exception | None = None


class Pooled(msgspec.Struct, kw_only=True):
    vector: "NDArray[numpy.float32]"
    usage: Usage = msgspec.field(default_factory=Usage)
    error: Exception | None = None


Result = TypeVar("Result", bound=Completion[Any] | Scored | Pooled)
_MOST_LAG = 1024
_CHARACTERS_A_TOKEN = 4
_USUAL_OUTPUT, _LONGEST_LIKELY_OUTPUT, _LONGEST_LIKELY_PROMPT = 256, 1024, 32768


class Task(msgspec.Struct, Generic[Result], frozen=True, kw_only=True):
    prompt: Any  # once submitted, a copy of the caller's: a string, or a list of messages or token ids
    params: SamplingParams
    size: int = 0  # the prompt's characters or token ids, and the bytes that its images hold
    index: int | None = None  # within a bulk call
    id: Any = None
    metadata: Any = None

    @property
    def lag(self) -> int:
        """How many steps after its submission the request counts as having arrived."""
        return 0

    @property
    def expected_tokens(self) -> int:
        """An estimate of the request's work, made before it is tokenized."""
        has_ids = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], int)
        return 1 + (self.size if has_ids else min(self.size // _CHARACTERS_A_TOKEN, _LONGEST_LIKELY_PROMPT))

    def failure(self, error: Exception, timings: Timings) -> Result:
        """Returns the result of a request that ended before it ran."""
        raise NotImplementedError


class GenerateTask(Task[Completion[Any]], frozen=True, kw_only=True):
    # A batch job sets these two, so that a resumed row sees what the first run's rows saw.
    now: datetime | None = None  # the time that the chat template is given
    max_context: int | None = None

    @property
    def expected_tokens(self) -> int:
        params = self.params
        output = _USUAL_OUTPUT if params.max_tokens is None else params.max_tokens
        likely = output if params.ignore_eos else max(min(output, _LONGEST_LIKELY_OUTPUT), params.min_tokens)
        return super().expected_tokens + likely

    def failure(self, error: Exception, timings: Timings) -> Completion[Any]:
        return Completion(
            params=self.params,
            index=self.index,
            id=self.id,
            metadata=self.metadata,
            finish_reason="error",
            error=error,
            timings=timings,
        )


class ScoreTask(Task[Scored], frozen=True, kw_only=True):
    """Asks for the log-probability of `continuation` after the prompt."""

    continuation: Any
    now: datetime | None = None  # as in GenerateTask
    max_context: int | None = None

    def failure(self, error: Exception, timings: Timings) -> Scored:
        return Scored(score=Score(logprob=0.0, tokens=0, is_greedy=False), error=error)


@dataclass(frozen=True, eq=False)
class Query:
    """All the documents of one `rerank` call share this object, by which its tokens are remembered."""

    text: str


class PoolTask(Task[Pooled], frozen=True, kw_only=True):
    """Asks for the prompt's embedding, or with a `query`, for a reranker's score of the prompt as a document."""

    prefix: str = ""  # the model's instruction, which goes before the text or the query
    query: Query | None = None

    @property
    def lag(self) -> int:
        """A call submits hundreds of texts at once. Spreading their ranks lets a short call pass the later ones."""
        return min(self.index or 0, _MOST_LAG)

    def failure(self, error: Exception, timings: Timings) -> Pooled:
        import numpy

        return Pooled(vector=numpy.empty(0, numpy.float32), error=error)
