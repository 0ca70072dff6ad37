"""headrace and its peers behind one interface: each opens as a function that times a workload."""

import asyncio
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peers import call
from headrace import AsyncEngine
from headrace.sdk.bench.roofline import Machine, bound_seconds, measure_machine
from headrace.sdk.bench.timing import measure, percentiles
from headrace.sdk.bench.workloads import Conversation, Turn, mix
from tests.support import step_loop


class Timing(NamedTuple):
    seconds: float
    slowest_gap_ms: float | None = None  # at the 99th percentile
    share: float | None = None  # of the machine's bound


Timer = Callable[[str, list[Conversation]], Timing]


def warm_up(vocabulary: int) -> list[Conversation]:
    return [[Turn(turns[0].tokens[:64], 4)] for turns in mix("chat", vocabulary, 4, seed=99)]


@contextmanager
def started(model: Path, **options: Any) -> Iterator[tuple[Any, Timer]]:
    """With the engine's back end."""
    engine = AsyncEngine(model, speculation="off", progress=False, **options)
    asyncio.run(engine.start())
    backend = step_loop(engine).runner.backend
    readings = [measure_machine(backend)]

    def timer(name: str, conversations: list[Conversation]) -> Timing:
        report = asyncio.run(measure(engine, conversations))
        readings.append(measure_machine(backend))
        machine = Machine(*map(max, *readings))  # its speed wanders, and a low reading would flatter the engine
        bound = bound_seconds(backend, machine, engine.plan.max_running, conversations)
        return Timing(report["seconds"], report["between_tokens_ms"].get("p99"), bound / report["seconds"])

    try:
        yield backend, timer
    finally:
        asyncio.run(engine.aclose())


@contextmanager
def headrace(model: Path, **options: Any) -> Iterator[Timer]:
    with started(model, **options) as (_, timer):
        yield timer


@contextmanager
def driven(python: Path | str, peer: str, **settings: Any) -> Iterator[Timer]:
    command = [python, Path(__file__).with_name("drivers.py"), peer, json.dumps(settings, default=str)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):

        def timer(name: str, conversations: list[Conversation]) -> Timing:
            print(json.dumps([conversations, name == "arrival"]), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"{peer} failed:\n{log.read()[-3000:]}")
            report = json.loads(line)
            return Timing(report["seconds"], percentiles(report["gaps"]).get("p99"))

        yield timer


@contextmanager
def llama(
    server: Path | None, bench: Path, model: Path, threads: int, repacks: bool = False, **asked: Any
) -> Iterator[Timer]:
    """llama-bench is faster than the server for one request, so it takes those. Only ik_llama.cpp `repacks`.

    `asked` goes into each request to the server.
    """

    def alone(name: str, conversations: list[Conversation]) -> Timing:
        prompt, output = len(conversations[0][0].tokens), conversations[0][0].output
        sizes = ("-p", prompt, "-n", 0) if name == "prefill" else ("-p", 0, "-n", 0, "-pg", f"{prompt},{output}")
        # Its own warm-up would repeat the whole prompt. A short test before the real one does as well.
        cold = ("--no-warmup",) if "--no-warmup" in call(bench, "--help") else ("--warmup", 0)
        own = ("-rtr", 1) if repacks else ()
        report = call(bench, "-m", model, "-t", threads, "-r", 1, "-o", "json", *cold, *own, "-p", 16, *sizes)
        return Timing(json.loads(report)[-1]["avg_ns"] / 1e9)

    def served(name: str, conversations: list[Conversation]) -> Timing:
        slots = 8 if name == "long" else 32  # they divide the context among them
        options = f"-np {slots} -t {threads}" + " -rtr" * repacks
        with driven("python3", "llama", server=server, model=model, options=options, asked=asked) as timer:
            timer("chat", [[Turn(conversations[0][0].tokens[::-1][:32], 4)]] * 4)
            return timer(name, conversations)

    def timer(name: str, conversations: list[Conversation]) -> Timing:
        if name == "warm-up":  # each process has its own
            return Timing(0)
        return (alone if name in ("stream", "prefill") else served)(name, conversations)

    yield timer
