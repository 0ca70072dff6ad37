"""Checks the back end's numbers against those of the reference back end, which is plain torch."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from ...errors import InsufficientMemory
from ...memory_plan import MemoryPlan
from ..engine import AsyncEngine
from .outcome import Outcome
from .subject import Subject
from .tasks import Answer

_TOLERANCES = {"float32": 1e-3, "native 16 bits": 0.02, "float16": 0.03, "bfloat16": 0.2, "int8": 0.2}


def tolerance(plan: MemoryPlan) -> float:
    """The mean error that rounding explains, given the coarsest format in which this engine computes."""
    formats = ["native 16 bits" if plan.backend == "native" and plan.dtype != "float32" else plan.dtype]
    # Both engines read the same quantized weights, but the native kernels also round their inputs to int8.
    if plan.kv_dtype == "int8" or (plan.quantization and plan.backend == "native" and plan.dtype != "float32"):
        formats.append("int8")
    return max(_TOLERANCES[each] for each in formats)


def mean_errors(ours: list[Answer], reference: list[Answer]) -> dict[str, float]:
    """The mean, since rounding may send one token to another expert. A broken kernel moves nearly every number."""
    errors = {}
    for name in ours[0].numbers:
        pairs = [
            pair
            for one, other in zip(ours, reference, strict=True)
            for pair in zip(one.numbers[name], other.numbers[name], strict=True)
        ]
        if pairs:
            # Vectors have no natural unit, so their error is relative.
            unit = fmean(abs(expected) for _, expected in pairs) if name == "vectors" else 1
            errors[name] = fmean(abs(found - expected) for found, expected in pairs) / (unit or 1)
    return errors


def _settings(plan: MemoryPlan) -> Iterator[dict[str, Any]]:
    """The most exact and independent reference comes first, and then those that need less of the device's memory."""
    yield {"dtype": "float32", "device": plan.device, "tensor_parallel": 1}
    yield {"dtype": plan.dtype, "device": plan.device, "tensor_parallel": plan.tensor_parallel}
    if plan.device != "cpu":
        yield {"dtype": plan.dtype, "device": "cpu", "tensor_parallel": 1, "memory_limit": None}


async def _reference(subject: Subject) -> AsyncEngine | InsufficientMemory:
    longest = max(len(probe.prompt) + probe.output + 1 for probe in subject.probes)
    common: dict[str, Any] = {"backend": "reference", "speculation": "off", "preemption": "recompute"}
    if subject.generates:  # a smaller KV cache would cut a pooled text elsewhere
        common["kv_cache_tokens"] = max(subject.engines.config.max_context or 0, longest, 16)
    for settings in _settings(subject.plan):
        try:
            return await subject.engines.running(**common, **settings)
        except InsufficientMemory as error:
            refusal = error
    return refusal


async def agreement(subject: Subject) -> Outcome:
    if subject.plan.backend == "reference":
        return Outcome("skipped", "This engine runs on the reference back end itself.")
    if subject.plan.backend == "transformers":
        return Outcome("skipped", "This model runs through transformers, so the reference back end can't run it.")
    ours = await subject.alone()
    engine = await _reference(subject)
    if isinstance(engine, InsufficientMemory):
        return Outcome("skipped", f"The reference back end does not fit: {str(engine).splitlines()[0]}")
    reference = [await subject.task.review(engine, probe, answer) for probe, answer in zip(subject.probes, ours)]
    errors, allowed = mean_errors(ours, reference), max(tolerance(subject.plan), tolerance(engine.plan))
    measured = " and ".join(f"{error:.2g} in {name}" for name, error in errors.items())
    return Outcome(
        "passed" if all(error <= allowed for error in errors.values()) else "failed",
        f"The mean error is {measured}, against the reference back end in {engine.plan.dtype} on "
        f"{engine.plan.device}. The tolerance is {allowed:g}.",
    )
