"""Lists the checks in the order in which they run, and keeps one that fails from stopping the others."""

import os
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path

from ...config import EngineConfig
from ...errors import describe
from ...kernels.findings import Finding
from ...validation import given_options
from . import agreement, invariance, machine, speed
from .interpreter import batch_invariant_dot
from .outcome import Outcome
from .probes import INTERPRETER_STEP_TOKENS, ProbeMaker
from .subject import Engines, Subject
from .tasks import Generating, Pooling, ProbeRunner

Check = Callable[[], Awaitable[Outcome]]
_LONGEST_OPTION = 120  # characters. A chat template may be pages long.
_LONGEST_CHAT = 400


async def _known(outcome: Outcome) -> Outcome:
    return outcome


async def _plan(subject: Subject) -> Outcome:
    return Outcome("passed", str(subject.plan))


async def _no_self_test(subject: Subject) -> Outcome:
    where = " in Triton's interpreter" if subject.interpreted else ""
    return Outcome("skipped", f"The {subject.plan.backend} back end ran no self-test{where} as it loaded.")


def _causes(error: BaseException) -> str:
    cause = error.__cause__
    if cause and str(cause) not in str(error):
        return f"{describe(error)}\nCaused by {describe(cause)}"
    return describe(error)


def _forget_self_test() -> None:
    """The report is of the card as it is now, so nothing is taken from an earlier start."""
    from ...engine.devices.hardware import device_count

    if device_count("cuda") or device_count("xpu"):
        with suppress(ImportError):  # loading the model reports a Triton that does not import
            from ...kernels.triton.self_test import forget_results

            forget_results()


class Doctor:
    def __init__(self, model: str, config: EngineConfig) -> None:
        given = {name: str(each) if isinstance(each, Path) else each for name, each in given_options(config).items()}
        self._options = ", ".join(f"{name}={value!r:.{_LONGEST_OPTION}}" for name, value in given.items())
        self._may_interpret = os.environ.get("TRITON_INTERPRET") == "1"
        if self._may_interpret and config.backend == "triton" and not config.max_step_tokens:
            # Prefill is then chunked without a long prompt.
            config = EngineConfig(**given_options(config), max_step_tokens=INTERPRETER_STEP_TOKENS)
        self._engines = Engines(model, config)
        self._resources = AsyncExitStack()
        self._subject: Subject | None = None
        self._findings: Sequence[Finding] = ()

    async def run(self, starting: Callable[[str], None], finished: Callable[[Finding], None]) -> None:
        async with self._resources:
            self._resources.push_async_callback(self._engines.aclose)
            for name, check in self._checks():
                starting(name)
                try:
                    outcome = await check()
                except Exception as error:
                    outcome = Outcome("failed", _causes(error))
                finished(Finding(name, *outcome))

    def _checks(self) -> Iterator[tuple[str, Check]]:
        """Those that use the user's own options come first, so that the model loads as few times as it can."""
        yield "versions", machine.versions
        yield "device", machine.device
        yield "options", partial(_known, Outcome("passed", f"{self._engines.model} with {self._options or 'defaults'}"))
        yield "model", self._load
        yield "plan", self._with_subject(_plan)
        yield "chat template", self._with_subject(_chat_template)
        for finding in self._findings:
            yield f"self-test: {finding.name}", partial(_known, Outcome(finding.status, finding.detail))
        if not self._findings:
            yield "self-test", self._with_subject(_no_self_test)
        yield "speed", self._with_subject(speed.speed)
        yield "bit-identity under load", self._with_subject(invariance.under_load)
        yield "bit-identity under preemption", self._with_subject(invariance.under_preemption)
        if self._engines.config.draft_model or (self._subject and self._subject.has_draft_head):
            yield "bit-identity with the draft model", self._with_subject(invariance.draft_model)
        yield "agreement with the reference", self._with_subject(agreement.agreement)

    def _with_subject(self, check: Callable[[Subject], Awaitable[Outcome]]) -> Check:
        if self._subject:
            return partial(check, self._subject)
        return partial(_known, Outcome("skipped", "The model did not load."))

    async def _load(self) -> Outcome:
        _forget_self_test()
        started = time.perf_counter()
        engine = await self._engines.running()
        seconds = time.perf_counter() - started
        model = await engine.session.model_info()
        self._findings = await engine.session.measure_backend(lambda backend: tuple(backend.findings))
        task: ProbeRunner = (
            Pooling(model.pooled_width, model.pooling_task == "rerank") if model.pooling_task else Generating()
        )
        interpreted = self._may_interpret and engine.plan.backend == "triton"
        if interpreted:
            self._resources.enter_context(batch_invariant_dot())
        probes = await ProbeMaker(engine, interpreted).compared()
        has_head = await engine.session.has_draft_head()
        self._subject = Subject(self._engines, engine.plan, task, probes, interpreted, model.is_encoder, has_head)
        revision = f" at revision {model.revision}" if model.revision else ""
        use = model.pooling_task or "generate"
        return Outcome("passed", f"Loaded a {model.model_type} model{revision} for {use}() in {seconds:.1f} s.")


async def _chat_template(subject: Subject) -> Outcome:
    engine = await subject.engines.running()
    if not subject.generates or not (await engine.session.model_info()).tokenizer.templates:
        return Outcome("skipped", "This model takes no chats.")
    ids = await engine.tokenize([{"role": "user", "content": "Hello"}])
    return Outcome("passed", f'A user\'s "Hello" is rendered as {await engine.detokenize(ids)!r:.{_LONGEST_CHAT}}')
