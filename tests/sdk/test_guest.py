"""The engine is a good guest in any host."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

from headrace import AsyncEngine, Engine, EngineClosed
from headrace.kernels.native.backend import NativeSpec
from tests.support import LONG, bits, emptied, run_python, slowed, until

FIXED = {"max_tokens": 20, "ignore_eos": True, "seed": 0, "logprobs": True}
LOOPS = [("asyncio", {}), ("asyncio", {"use_uvloop": True}), ("trio", {})]


def engine_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("headrace")]


async def use(engine):
    async def prompts():
        yield "a"
        await anyio.sleep(0.001)
        yield "b"

    with anyio.move_on_after(0.01):
        await engine.generate("x", **LONG)
    streamed = [token.id async for token in engine.stream("x", **FIXED)]
    return streamed, bits(await engine.generate_many(prompts(), **FIXED))


def test_event_loops_of_every_kind_share_one_engine_from_their_own_threads(tiny):
    engine = AsyncEngine(tiny)
    anyio.run(engine.start, backend="trio")
    expected = asyncio.run(use(engine))
    with ThreadPoolExecutor(6) as pool:
        runs = [
            pool.submit(anyio.run, use, engine, backend=name, backend_options=options) for name, options in LOOPS * 2
        ]
        assert [run.result() for run in runs] == [expected] * 6
    anyio.run(engine.aclose, backend="trio")
    assert (engine.state, engine_threads()) == ("closed", [])


async def test_a_loop_that_closes_takes_only_its_own_requests(engine):
    def abandon():
        async def read():
            async for _ in engine.stream("x", **LONG):
                loop.stop()

        loop = asyncio.new_event_loop()
        task = loop.create_task(read())
        task._log_destroy_pending = False
        loop.run_forever()
        loop.close()
        return task

    with slowed(engine, 0.02):
        ours = asyncio.create_task(engine.generate("y", **FIXED))
        task = await asyncio.to_thread(abandon)
        assert len((await ours).token_ids) == 20
        await emptied(engine)
    assert engine.stats().cancelled == 1 and not task.done()


async def test_the_blocking_engine_works_inside_a_running_loop_beside_another(engine, tiny):
    expected = await engine.generate("x", **FIXED)
    with Engine(tiny, device="cpu") as blocking:
        assert bits([blocking.generate("x", **FIXED)]) == bits([expected])
        stream = blocking.stream("x", **FIXED)
        assert [token.id for token in stream] == stream.completion.token_ids == expected.token_ids
        assert [result.index for result in blocking.map(iter("abc"), ordered=True, **FIXED)] == [0, 1, 2]
        assert bits(blocking.sample("x", 2, **FIXED)) == bits(await engine.sample("x", 2, **FIXED))
        assert blocking.score("x", ["y"]) == await engine.score("x", ["y"])
        assert blocking.detokenize(blocking.tokenize("héllo")) == "héllo"
        with slowed(blocking):
            kept = blocking.submit("x", **LONG)
            for _ in kept:
                break
            blocking.drain()
        assert blocking.stats().cancelled == 1


async def test_states_and_what_draining_and_closing_do_to_pending_work(tiny):
    engine = AsyncEngine(tiny)
    with pytest.raises(EngineClosed, match="not started"):
        await engine.generate("x")
    starting = asyncio.create_task(engine.start())
    await asyncio.sleep(0)
    assert engine.state == "starting"
    await starting
    with slowed(engine):
        short, endless = await engine.submit("x", **FIXED), await engine.submit("x", **LONG)
        await engine.drain(timeout=0.01)
        assert engine.state == "draining"
        with pytest.raises(EngineClosed, match="draining"):
            await engine.generate("x")
        assert len([token async for token in short]) == 20
        await engine.aclose()
    with pytest.raises(EngineClosed, match="closed"):
        async for _ in endless:
            pass
    await engine.aclose()
    assert (engine.state, engine.stats().finished, engine.stats().kv_tokens_used) == ("closed", 1, 0)


async def test_drain_lets_everything_finish(tiny):
    async with AsyncEngine(tiny, max_running=2) as engine:
        streams = [await engine.submit("x", **FIXED) for _ in range(9)]
        await engine.drain()
        assert [stream.completion.finish_reason for stream in streams] == ["length"] * 9


async def test_cancelling_start_leaves_nothing_behind(tiny, monkeypatch):
    loading, engine = threading.Event(), AsyncEngine(tiny, device="cpu")

    def load_for_ever(spec, options):
        while not loading.set():
            options.progress(0)

    monkeypatch.setattr(NativeSpec, "load", load_for_ever)
    task = asyncio.create_task(engine.start())
    await until(loading.is_set)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), engine.state, engine_threads()) == (True, "closed", [])


async def test_a_dropped_engine_stops(tiny):
    await AsyncEngine(tiny).start()
    gc.collect()
    await until(lambda: not engine_threads())


def test_cycles_leak_no_thread_file_or_mapping(tiny, tmp_path):
    def cycle():
        with Engine(tiny, device="cpu", kv_cache_tokens=2**20, swap_dir=tmp_path) as engine:
            engine.generate("x", max_tokens=2)
        return engine  # a closed engine that is still referenced holds nothing

    process, kept = psutil.Process(), [cycle()]
    files, threads, mapped = process.num_fds(), process.num_threads(), process.memory_info().vms
    kept += [cycle() for _ in range(5)]
    assert process.num_fds() <= files and engine_threads() == [] and process.num_threads() <= threads + 1
    assert process.memory_info().vms - mapped < kept[0].plan.kv_cache_bytes


def test_it_is_silent_changes_no_global_state_and_may_be_left_open_at_exit(tiny):
    script = """
        import logging, os, random, signal, sys, threading, torch, headrace

        def state():
            found = []
            thread = threading.Thread(target=lambda: found.append(torch.get_num_threads()))
            thread.start(), thread.join()
            torch_state = torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_rng_state().tolist()
            hooks = sys.excepthook, signal.getsignal(signal.SIGINT), logging.root.handlers[:], sys.getswitchinterval()
            return found, torch_state, hooks, dict(os.environ), random.getstate(), 5e-324 * 2

        before = state()
        engine = headrace.Engine(sys.argv[1], device="cpu", threads=3)
        engine.start()
        engine.generate("x", max_tokens=5, regex="a+")
        assert state() == before
        running = [engine.submit("x", ignore_eos=True) for _ in range(50)]
    """
    result = run_python(script, tiny)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_a_forked_child_gets_a_clear_error(tiny):
    script = """
        import os, sys, headrace
        with headrace.Engine(sys.argv[1], device="cpu") as engine:
            if os.fork() == 0:
                try:
                    engine.generate("x")
                except headrace.EngineClosed as error:
                    print(error)
                sys.exit()
            print(os.wait()[1], len(engine.generate("x", max_tokens=1).token_ids))
    """
    output = run_python(script, tiny).stdout
    assert "forked" in output and output.endswith("0 1\n")


@pytest.mark.parametrize(
    "body",
    [
        "with Engine(model) as e: print(flush=True); list(e.map(itertools.repeat('x')))",
        "async def main():\n async with AsyncEngine(model) as e:\n"
        "  print(flush=True); await e.generate_many(itertools.repeat('x'))\nasyncio.run(main())",
    ],
    ids=["blocking", "async"],
)
def test_ctrl_c_ends_the_program(tiny, body):
    script = (
        "import asyncio, itertools, signal\nfrom headrace import *\n"
        f"signal.signal(signal.SIGINT, signal.default_int_handler)\nmodel = {str(tiny)!r}\n{body}"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as app:
        app.stdout.readline()
        os.kill(app.pid, signal.SIGINT)
        assert app.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
