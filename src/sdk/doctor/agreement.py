"""Checks the back end's numbers against those of the reference back end, which is plain torch.

Rounding moves some models ten times as far as others. So an error above the fixed tolerance is judged again, against
the error that the reference back end itself makes on this model in bfloat16.
"""

import itertools
from statistics import fmean
from typing import Any, NamedTuple

from ...errors import InsufficientMemory
from ...memory_plan import MemoryPlan
from .outcome import Outcome
from .subject import Subject
from .tasks import Answer


class Tolerance(NamedTuple):
    fixed: float
    times_bfloat16: float  # as a multiple of the reference's own error in bfloat16


_TOLERANCES = {
    "float32": Tolerance(0.001, 0),
    "float16": Tolerance(0.02, 1),
    "bfloat16": Tolerance(0.05, 3),
    "int8": Tolerance(0.15, 6),
}
_ASSUMED_BFLOAT16_ERROR = 0.1  # for a model too large to measure it on, since that takes a float32 run


class _Review(NamedTuple):
    plan: MemoryPlan
    answers: list[Answer]


def _tolerance(plan: MemoryPlan) -> Tolerance:
    """The coarsest format in which the engine computes decides it."""
    # Both engines read the same quantized weights, but the native kernels also round a matmul's inputs to int8.
    rounds_inputs = plan.quantization and plan.backend == "native" and plan.dtype != "float32"
    return _TOLERANCES["int8" if rounds_inputs or plan.kv_dtype == "int8" else plan.dtype]


def _mean_errors(answers: list[Answer], reference: list[Answer]) -> dict[str, float]:
    """Rounding may send a token to another expert, so the largest error says little. A broken kernel moves the mean."""
    errors = {}
    for name in answers[0].numbers:
        pairs = [
            pair
            for one, other in zip(answers, reference, strict=True)
            for pair in zip(one.numbers[name], other.numbers[name], strict=True)
        ]
        if pairs:
            # Vectors have no natural unit, so their error is relative.
            unit = fmean(abs(expected) for _, expected in pairs) if name == "vectors" else 1
            errors[name] = fmean(abs(found - expected) for found, expected in pairs) / (unit or 1)
    return errors


async def _review(subject: Subject, dtypes: list[str], chosen: slice = slice(None)) -> _Review | None:
    """The numbers of the first reference engine that fits in memory, for the tokens that the subject generated."""
    import torch

    from ...engine.devices.hardware import has_bfloat16

    plan, answers = subject.plan, await subject.alone()
    options: dict[str, Any] = {"backend": "reference", "speculation": "off", "preemption": "recompute"}
    if subject.generates:  # a smaller KV cache would cut a pooled text shorter
        longest = max(len(probe.prompt) + probe.output + 1 for probe in subject.probes)
        options["kv_cache_tokens"] = max(subject.engines.config.max_context or 0, longest, 16)
    # One device comes first, so that a fault in the sharding is not shared by the reference.
    places: list[dict[str, Any]] = [
        {"device": plan.device, "tensor_parallel": ranks} for ranks in sorted({1, plan.tensor_parallel})
    ]
    if plan.device != "cpu":
        places.append({"device": "cpu", "tensor_parallel": 1, "memory_limit": subject.engines.config.host_memory_limit})
    for place, dtype in itertools.product(places, dict.fromkeys(dtypes)):
        if dtype == "bfloat16" and not has_bfloat16(torch.device(place["device"])):
            continue
        try:
            engine = await subject.engines.running(**options, **place, dtype=dtype)
        except InsufficientMemory:
            continue
        pairs = zip(subject.probes[chosen], answers[chosen])
        return _Review(engine.plan, [await subject.task.review(engine, probe, answer) for probe, answer in pairs])
    return None


async def _bfloat16_error(subject: Subject, exact: _Review) -> float:
    short = slice(1, None)  # torch's bfloat16 matmul is very slow on some CPUs, so the long probe is left out
    rounded = await _review(subject, ["bfloat16"], short) if exact.plan.dtype == "float32" else None
    return max(_mean_errors(rounded.answers, exact.answers[short]).values()) if rounded else _ASSUMED_BFLOAT16_ERROR


async def agreement(subject: Subject) -> Outcome:
    if subject.plan.backend == "reference":
        return Outcome("skipped", "This engine runs on the reference back end itself.")
    if subject.plan.backend == "transformers":
        return Outcome("skipped", "This model runs through transformers, so the reference back end can't run it.")
    reference = await _review(subject, ["float32", subject.plan.dtype])
    if not reference:
        return Outcome("skipped", "The reference back end needs more memory for this model than it may use here.")
    errors = _mean_errors(await subject.alone(), reference.answers)
    allowed, times_bfloat16 = _tolerance(subject.plan)
    if max(errors.values()) > allowed and times_bfloat16:
        allowed = max(allowed, times_bfloat16 * await _bfloat16_error(subject, reference))
    measured = ", ".join(f"{error:.2g} in {name}" for name, error in errors.items())
    return Outcome(
        "passed" if all(error <= allowed for error in errors.values()) else "failed",
        f"Mean error: {measured}.\n"
        f"The tolerance is {allowed:.2g}, against the reference in {reference.plan.dtype} on {reference.plan.device}.",
    )
