"""What an option can affect. Each field of `EngineConfig` and `SamplingParams` names one of the kinds here."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Effects:
    changes_answer: bool
    # The part of a batch job's file that records the option. None leaves it out of the job's identity.
    job_entry: Literal["options", "seed", "numerics", "model", "max_context"] | None
    applies_to_embedding: bool
    is_constraint: bool  # an output constraint, of which a request may have only one
    is_slow_to_prepare: bool  # compiled or tokenized for each request, so that other requests must not wait behind it
    is_python_only: bool = False  # it is, or asks for, a Python object, so no file, flag or HTTP request may have it


# Speed, memory, queueing and display, which leave the answer bit-identical.
RESOURCES = Effects(
    changes_answer=False, job_entry=None, applies_to_embedding=True, is_constraint=False, is_slow_to_prepare=False
)

# The kinds of sampling option.
ANY_ANSWER = replace(RESOURCES, changes_answer=True, job_entry="options")  # a generated text or an embedding
GENERATION = replace(ANY_ANSWER, applies_to_embedding=False)
COMPILED = replace(GENERATION, is_slow_to_prepare=True)
CONSTRAINT = replace(COMPILED, is_constraint=True)
PYTHON_ONLY = replace(GENERATION, job_entry=None, is_python_only=True)
SEED = replace(GENERATION, job_entry="seed")
ISOLATION = replace(RESOURCES, job_entry="options")  # which requests may share the prefix cache

# The kinds of engine option.
NUMERICS = replace(RESOURCES, changes_answer=True, job_entry="numerics")  # rounding
MODEL = replace(RESOURCES, changes_answer=True, job_entry="model")  # the weights, and how text goes in and out
CONTEXT = replace(RESOURCES, changes_answer=True, job_entry="max_context")
