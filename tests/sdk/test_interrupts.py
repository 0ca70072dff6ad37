"""Ctrl-C at each line of each blocking call, raised through `sys.settrace`."""

import itertools
import os
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file

import headrace
from headrace import Engine, InvalidRequest, RequestFailed
from tests.models.adapters import save_adapter
from tests.models.encoders import save_pooled
from tests.support import loaded, run_python, slowed

# A finalizer or an unstarted coroutine can be where the interrupt lands.
pytestmark = pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
)
PACKAGE = str(Path(headrace.__file__).parent)
OPTIONS = {"device": "cpu", "threads": 1, "kv_cache_tokens": 512}
SHORT = {"max_tokens": 3, "ignore_eos": True, "temperature": 0}
ADAPTED = SHORT | {"adapter": "a"}


def traced(call, on_line):
    def trace(frame, event, argument):
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)


def points_of(call):
    """Each line's first visit, and one later visit."""
    visits, rng = {}, random.Random(0)
    traced(call, lambda line: visits.update({line: visits.get(line, 0) + 1}))
    return [(line, visit) for line, count in visits.items() for visit in {0, rng.randrange(count)}]


def interrupt(call, point):
    """Returns the KeyboardInterrupt, whose traceback keeps the call's frames alive, as a notebook's does."""
    visits = itertools.count()

    def on_line(line):
        if line == point[0] and next(visits) == point[1]:
            raise KeyboardInterrupt

    try:
        traced(call, on_line)
    except KeyboardInterrupt as error:
        return error


def elsewhere(function, point):
    """Runs it on another thread, which a lock that was left held would stop."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    if not future.exception(60):
        return future.result()
    raise AssertionError(f"after Ctrl-C at {point}") from future.exception()


def assert_idle(engine):
    """Nothing is left that would hold up `drain`, `update_weights` or `unload_adapter`."""
    service, loop = engine.session._service, loaded(engine).loop

    def leftovers():
        users = [adapter.users | adapter.holds for adapter in service.adapters._named.values()]
        return [*filter(None, [service.requests.open, loop._holders, engine.session._bulk_calls, loop.jobs, *users])]

    deadline = time.monotonic() + 20
    while found := leftovers():
        assert time.monotonic() < deadline, found
        time.sleep(0.001)


def sweep(engine, call, answer, seen):
    expected, interrupted = answer(), 0
    call()  # which does the imports
    for point in points_of(call):
        if point not in seen:
            seen.add(point)
            error = interrupt(call, point)
            interrupted += error is not None
            assert elsewhere(lambda: (assert_idle(engine), answer())[1], point) == expected, point
    assert interrupted


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def blocking(tiny, adapter):
    with Engine(tiny, adapters={"a": adapter}, max_queued=2, **OPTIONS) as engine:
        yield engine


def read(stream):
    with stream:
        return list(stream)


def refused(engine):
    with pytest.raises(InvalidRequest):
        engine.generate("The", adapter="missing")


CALLS = {
    "generate": lambda engine: engine.generate("The", timeout=60, **ADAPTED),
    "refused": refused,
    "stream": lambda engine: read(engine.stream("The", **ADAPTED)),
    "submit": lambda engine: read(engine.submit("The", **ADAPTED)),
    "map": lambda engine: read(engine.map(iter(["a", None, "b", "c"]), ordered=True, window=3, **ADAPTED)),
    "generate_many": lambda engine: engine.generate_many(["a", None, "b", "c"], **ADAPTED),
    "sample": lambda engine: engine.sample("The", 3, **ADAPTED),
    "classify": lambda engine: engine.classify("The", ["a", "b", "c"], adapter="a"),
    "tokenize": lambda engine: engine.detokenize(engine.tokenize("The")),
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_line_of_a_request_leaves_nothing_behind(blocking, name):
    sweep(blocking, lambda: CALLS[name](blocking), lambda: blocking.generate("A", **ADAPTED).token_ids, set())


def test_ctrl_c_at_any_line_of_an_embedding_leaves_nothing_behind(tmp_path):
    with Engine(save_pooled("bert", tmp_path), device="cpu", threads=1) as engine:
        sweep(engine, lambda: engine.embed(["a", "b", "c"]), lambda: engine.embed("a").tolist(), set())


def test_ctrl_c_at_any_line_of_a_change_of_weights_leaves_them_whole(blocking, tiny, adapter):
    same = {"model.norm.weight": load_file(tiny / "model.safetensors")["model.norm.weight"]}

    def answer():
        blocking.wake()
        blocking.update_weights(same)
        if "b" in blocking.session.adapter_names:
            blocking.unload_adapter("b")
        return blocking.generate("A", **ADAPTED).token_ids

    seen = set()
    sweep(blocking, lambda: (blocking.sleep(), blocking.wake()), answer, seen)
    sweep(blocking, lambda: blocking.update_weights(same), answer, seen)
    sweep(blocking, lambda: (blocking.load_adapter("b", adapter), blocking.unload_adapter("b")), answer, seen)


def test_a_stream_that_is_read_again_after_ctrl_c_never_skips_a_token(blocking):
    options = SHORT | {"max_tokens": 5}
    expected, outcomes = blocking.generate("The", **options).token_ids, set()
    stream = blocking.submit("The", **options)
    for point in points_of(stream.__next__):
        with blocking.submit("The", **options) as stream:
            if interrupt(stream.__next__, point):
                try:
                    assert [token.id for token in stream] == expected, point
                    outcomes.add("whole")
                except RequestFailed:
                    outcomes.add("failed")
    assert outcomes == {"whole", "failed"}


@pytest.mark.parametrize("stride", [5, 1])
def test_ctrl_c_at_any_line_of_a_batch_job_loses_no_row(blocking, tmp_path, stride):
    (tmp_path / "in.txt").write_text("a\nb\nc\n")
    outputs = (tmp_path / f"{number}.jsonl" for number in itertools.count())

    def run(output):
        assert blocking.run_batch(tmp_path / "in.txt", output, seed=0, **SHORT).rows == 3
        return sorted(line.partition('"timings"')[0] for line in output.read_text().splitlines())

    expected = run(next(outputs))
    points = [each for each in points_of(lambda: run(next(outputs))) if f"{os.sep}batch{os.sep}" in each[0][0]]
    for point, output in zip(points[::stride], outputs):
        error = interrupt(lambda: run(output), point)  # noqa: B023, F841
        assert elsewhere(lambda: (assert_idle(blocking), run(output))[1], point) == expected, point  # noqa: B023


def test_ctrl_c_at_any_line_of_starting_draining_or_closing_leaves_an_engine_that_closes(tiny):
    threads = set(threading.enumerate())

    def life(engine):
        engine.start()
        engine.drain()
        engine.close()

    life(Engine(tiny, **OPTIONS))
    first = Engine(tiny, **OPTIONS)
    for point in points_of(lambda: life(first)):
        if not point[1] and not point[0][0].endswith(("waiting.py", "blocking.py", "engine.py")):
            engine = Engine(tiny, **OPTIONS)
            interrupt(lambda: life(engine), point)  # noqa: B023
            elsewhere(engine.close, point)
            assert engine.state == "closed" and engine.session.finished
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name == "headrace-engine"]


def test_a_blocking_call_does_not_wait_in_the_threading_module(blocking):
    """Its events and conditions are written in Python, and an interrupt can leave their locks held."""
    functions = set()
    sys.setprofile(lambda frame, event, argument: functions.add((frame.f_code.co_filename, frame.f_code.co_name)))
    try:
        with slowed(blocking):
            for call in CALLS.values():
                call(blocking)
    finally:
        sys.setprofile(None)
    assert {Path(file).name for file, name in functions if name == "wait"} == {"session.py", "waiting.py"}


def test_the_interpreter_exits_cleanly_after_ctrl_c_in_a_long_update(tiny):
    script = """
        import signal, sys, threading, time, torch, headrace

        def gathered():
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            deadline = time.monotonic() + 3  # past the time for which closing waits
            while time.monotonic() < deadline:
                torch.ones(300, 300) @ torch.ones(300, 300)
            print("gathered")
            yield "model.norm.weight", torch.ones(3)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with headrace.Engine(sys.argv[1], device="cpu", threads=1) as engine:
                engine.update_weights(gathered())
        except KeyboardInterrupt:
            pass
    """
    result = run_python(script, tiny)
    assert (result.returncode, result.stdout) == (0, "gathered\n"), result.stderr
