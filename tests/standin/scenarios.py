"""What an engine is put through on the stand-in card. Each runs in a process of its own:

python -m tests.standin 90 python -m tests.standin.scenarios MODELS NAME [ARGUMENT...]
"""

import contextlib
import gc
import io
import logging
import logging.handlers
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from headrace import Engine, EngineClosed, InvalidConfig, plan
from headrace.engine.speculation.payoff import DraftCount
from headrace.sdk.cli.commands import main
from tests.standin.card import Refusal
from tests.standin.process import card
from tests.support import bits, paused, step_loop

# The largest step is past the 128 tokens at which offloading and the vendor's matmul change their ways.
OPTIONS = {"device": "cuda", "dtype": "float16", "max_step_tokens": 144, "max_running": 4, "max_context": 400}
OPTIONS |= {"kv_cache_tokens": 1024, "speculation": "off", "prefix_cache": False}
SWAPPING = {"kv_cache_tokens": 128, "max_context": 128, "preemption": "swap"}
SAMPLING = {"max_tokens": 4, "ignore_eos": True, "logprobs": True, "seed": 1, "top_k": 20}
FEATURES = ["tall tiles", "graphs", "dependent launch", "inline assembly", "tuned tiles", "pinned reads"]
log = logging.handlers.BufferingHandler(10_000)


def warnings():
    return [each.getMessage() for each in log.buffer if each.levelno >= logging.WARNING]


def prompts(*lengths):
    return [random.Random(length).choices(range(3, 300), k=length) for length in lengths]


def start(model="dense", **options):
    return Engine(MODELS / model, **OPTIONS | options)


def backend_of(engine):
    return step_loop(engine._engine).runner.backend


def assert_right(completions, model="dense", tolerance=0.03, adapter=None, **options):
    """By the reference back end on the CPU, in float32."""
    with Engine(MODELS / model, device="cpu", backend="reference", dtype="float32", **options) as reference:
        for each in completions:
            ids = each.prompt_token_ids + each.token_ids
            scored = reference.generate(ids, max_tokens=1, prompt_logprobs=True, adapter=adapter)
            expected = torch.tensor(scored.prompt_logprobs[-len(each.token_ids) :])
            assert (torch.tensor(each.logprobs) - expected).abs().max() < tolerance, (each.logprobs, expected)


def answers(engine, lengths=(150, 9), **sampling):
    return finished([engine.submit(prompt, **SAMPLING | sampling) for prompt in prompts(*lengths)])


def answers_with_preemption(engine):
    """In a cache of 128 tokens, the second has to push the first out."""
    with paused(engine._engine) as held:
        first = engine.submit(prompts(60)[0], **SAMPLING)
        held.wait()
        second = engine.submit(prompts(90)[0], **SAMPLING, priority=-1)
    return finished([first, second])


def finished(streams):
    for stream in streams:
        list(stream)
    return [stream.completion for stream in streams]


def assert_load_changes_no_bit(engine, lengths, **sampling):
    together = answers(engine, lengths, **sampling)
    assert bits(together) == bits(each for length in lengths for each in answers(engine, [length], **sampling))
    return together


def refuse(status, when=lambda *details: True):
    def hook(*details):
        if when(*details):
            raise Refusal(status)

    return hook


def batch_invariance(dtype="float16", kv_dtype=None):
    """Every prompt is cut into other chunks beside the others than alone, and one is long enough to be split."""
    with start(dtype=dtype, kv_dtype=kv_dtype) as engine:
        found = assert_load_changes_no_bit(engine, (3, 290, 40, 141), prompt_logprobs=True)
        drafted = [
            engine.generate(each.prompt_token_ids + each.token_ids, max_tokens=1, prompt_logprobs=True)
            for each in found
        ]
        assert [each.prompt_logprobs[-4:] for each in drafted] == [each.logprobs for each in found]
    assert card.calls["GraphLaunch"] and not warnings()
    assert_right(found, tolerance=0.03 if (dtype, kv_dtype) == ("float16", None) else 0.2)


def cache_growth():
    with mock.patch("headrace.kernels.triton.backend.SLAB_BYTES", 16_384), start(prefix_cache=True) as engine:
        at_first, card.memory = engine.stats().kv_bytes_held, card.held_bytes("device") + 50_000
        found = answers(engine, (70, 80, 90)) + engine.sample(prompts(70)[0], n=2, **SAMPLING)
        assert at_first < engine.stats().kv_bytes_held < at_first + 50_000
    assert any("can't grow" in each for each in warnings())
    assert_right(found)


def swap(model="dense", store="memory", dtype="float16"):
    with (
        tempfile.TemporaryDirectory() as folder,
        start(model, **SWAPPING, dtype=dtype, swap_dir=folder if store == "disk" else None) as engine,
    ):
        found = answers_with_preemption(engine)
        assert bits(found) == bits(answers(engine, [60]) + answers(engine, [90]))
        assert engine.stats().swap_outs
    assert_right(found, model, tolerance=1e-4 if dtype == "float32" else 0.03)


def a_step_fails_while_blocks_are_swapped():
    with start(**SWAPPING) as engine:
        expected, runner = bits(answers_with_preemption(engine)), step_loop(engine._engine).runner
        launch, reset, left_running = runner.launch, runner.backend.reset, []

        def fail_once(work):
            handle = launch(work)
            if work.swap_outs and not left_running:
                runner.backend.reset = lambda: (reset(), left_running.append(card.busy_streams))
                raise RuntimeError("CUDA error: out of memory")
            return handle

        runner.launch = fail_once
        assert bits(answers_with_preemption(engine)) == expected
        assert left_running[0] == [], "a stream was still running after the reset"


def closing_in_the_middle_of_a_swap():
    with start(**SWAPPING) as engine:
        loop = step_loop(engine._engine)
        launch = loop.runner.launch

        def stop_at_a_swap(work):
            if work.swap_outs:
                loop.inbox.put(None)
            return launch(work)

        loop.runner.launch = stop_at_a_swap
        with pytest.raises(EngineClosed):
            answers_with_preemption(engine)


def sleep_and_wake():
    with start() as engine:
        expected = bits(answers(engine))
        engine.sleep()
        assert card.leftovers() == []
        engine.wake()
        assert bits(answers(engine)) == expected
        engine.sleep()


def weight_updates():
    with start() as engine:
        running = engine.submit(prompts(20)[0], **SAMPLING)
        next(running)
        engine.update_weights(load_file(MODELS / "other/model.safetensors", device="cpu"))
        found = answers(engine)
        engine.update_weights(
            {name: each.cuda() for name, each in load_file(MODELS / "dense/model.safetensors").items()}
        )
        assert_right(answers(engine))
        running.close()
    assert_right(found, "other")


def adapters():
    with start() as engine:
        plain = engine.submit(prompts(20)[0], **SAMPLING | {"max_tokens": 12})
        engine.load_adapter("one", MODELS / "adapter")
        found = assert_load_changes_no_bit(engine, (150, 9), adapter="one")
        engine.unload_adapter("one")
        list(plain)
    assert_right([plain.completion])
    assert_right(found, adapter="one", adapters={"one": MODELS / "adapter"})


def draft_model():
    with start(draft_model=MODELS / "dense", speculation="ngram") as engine:
        found = answers(engine, (150,), temperature=0, max_tokens=12)
        engine.sleep()
        engine.wake()
        assert bits(answers(engine, (150,), temperature=0, max_tokens=12)) == bits(found)
        assert engine.stats().accepted_tokens >= 8
    assert not warnings()
    assert_right(found)


def draft_head():
    """The model has sparse attention, streams, n-grams and a recurrent state. Few tokens are allowed, so drafts hit."""
    narrow = {"allowed_token_ids": [5, 6], "temperature": 5, "max_tokens": 8}
    with start("with a head", speculation="mtp") as engine:
        with mock.patch.object(DraftCount, "choose", return_value=0):
            plain = answers(engine, (30, 9), **narrow)
        with mock.patch.object(DraftCount, "choose", return_value=2):
            assert bits(answers(engine, (30, 9), **narrow)) == bits(plain) and engine.stats().accepted_tokens
    assert not warnings()
    assert_right(plain, "with a head", tolerance=0.2)


def logits_and_states_on_the_host():
    with start() as engine:
        plain = answers(engine, (20, 9), hidden_states="all")
        streams = [engine.submit(prompts(20)[0], **SAMPLING, logits_processors=lambda ids, logits: logits)]
        found = finished([*streams, engine.submit(prompts(9)[0], **SAMPLING, hidden_states="last")])
    assert bits(found) == bits(plain) and found[1].hidden_states.tolist() == plain[1].hidden_states[-1].tolist()
    with Engine(MODELS / "dense", device="cpu", backend="reference", dtype="float32") as reference:
        expected = reference.generate(prompts(20)[0], max_tokens=0, hidden_states="all").hidden_states
    assert abs(plain[0].hidden_states - expected).max() < 0.05 and not warnings()


def images(model):
    """The first image's patches take more than one step. The second request's image is still encoded after waking."""
    pictures = [Image.effect_mandelbrot(size, (-2, -1, 1, 1), 20) for size in ((64, 56), (20, 30))]
    chats = [[{"role": "user", "content": [{"type": "image", "image": each}]}] for each in pictures]
    with start(model) as engine:
        found = finished([engine.submit(chat, **SAMPLING) for chat in chats])
        engine.sleep()
        engine.wake()
        assert bits([engine.generate(chats[1], **SAMPLING)]) == bits(found[1:])
    assert card.calls["GraphLaunch"] and not warnings()
    with Engine(MODELS / model, device="cpu", backend="reference", dtype="float32") as reference:
        for chat, each in zip(chats, found):
            assert abs(reference.score(chat, [each.token_ids])[0].logprob - sum(each.logprobs)) < 0.1


def vendors_matmul():
    with start(deterministic=False) as engine:
        card.calls.clear()
        found = answers(engine)
        assert card.calls["mm"] and card.calls["GraphLaunch"]
    assert_right(found)


def offloading(model, share):
    """Options that leave about that share of the weights on the host."""
    steps = {"max_running": 32}  # or the plan would make room by shrinking them
    roomy = plan(MODELS / model, **OPTIONS | steps)
    needed = roomy.weights_bytes + roomy.kv_cache_bytes + roomy.scratch_bytes + roomy.graph_bytes
    return steps | {"memory_limit": int(needed - share * roomy.weights_bytes)}


def offload(model="dense", pinning="allowed"):
    with start(model) as engine:
        expected = bits(answers(engine))
    if pinning == "refused":
        card.hooks["MemHostRegister"] = refuse("NOT_SUPPORTED")
    with (
        mock.patch("headrace.kernels.triton.offload.REBALANCING_STEPS", 3),
        start(model, **offloading(model, 0.3)) as engine,
    ):
        assert engine.plan.offloaded_bytes
        assert bits(answers(engine)) == bits(answers(engine)) == expected


def offloaded_embeddings_keep_graphs():
    with start(**offloading("dense", 0.01)) as engine:
        assert "of embeddings stay" in engine.plan.notes[0]
        card.calls.clear()
        found = answers(engine, (140,), max_tokens=1)
        assert (card.calls["GraphLaunch"], card.calls["LaunchKernelEx"]) == (1, 2)  # sampling has two kernels
    assert_right(found)


def two_engines():
    """They start at once on a card whose tiles must be timed, while the application uses every stream of torch's."""
    card.name = f"Stand-in {random.random()}"

    def work_of_the_application():
        for _ in card.pool:
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.ones(4, device="cuda").sum().item()

    def disturb():
        if card.calls["StreamEndCapture"] < 3:
            pool.submit(work_of_the_application).result()

    def run():
        with start() as engine:
            return answers(engine)

    card.hooks["StreamEndCapture"] = disturb
    with ThreadPoolExecutor(4) as pool:
        first, second = (each.result() for each in [pool.submit(run), pool.submit(run)])
    streams = len(card.streams)
    assert bits(first) == bits(second) == bits(run())
    assert len(card.streams) == streams
    assert not card.calls["CtxSynchronize"] and not warnings()
    assert_right(first)


def a_capture_is_spoiled_by_another_thread():
    def synchronize():
        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()

    def spoil():
        if card.calls["StreamEndCapture"] in (0, 5):
            pool.submit(synchronize).result()

    card.hooks["StreamEndCapture"] = spoil
    with ThreadPoolExecutor(1) as pool, start() as engine:
        card.calls["GraphLaunch"] = 0
        assert_right(answers(engine))
    assert card.calls["CtxSynchronize"] == 2 and card.calls["GraphLaunch"] and not warnings()


def captures_are_refused(call, after="0"):
    card.name = f"Stand-in H100 {random.random()}"
    card.hooks[call] = refuse("NOT_SUPPORTED", lambda: card.calls[call] >= int(after))
    with start() as engine:
        card.calls["GraphLaunch"] = 0
        assert_right(answers(engine))
    (warning,) = warnings()
    assert "graphs" in warning and not card.calls["GraphLaunch"]


def modules_are_refused(name):
    card.name = f"Stand-in H100 {random.random()}"
    card.hooks["ModuleLoadData"] = refuse("INVALID_IMAGE", lambda kernel: name in ("all", kernel.name))
    with pytest.raises(InvalidConfig, match=r"INVALID_IMAGE.*driver"):
        start(backend="triton").start()
    log.buffer.clear()
    assert_reference_serves("INVALID_IMAGE", "driver")


def assert_reference_serves(*words):
    with start() as engine:
        assert (engine.plan.backend, engine.plan.device) == ("reference", "cuda")
        assert_right(answers(engine))
    (warning,) = warnings()
    assert all(word in warning for word in words) and warning in engine.plan.notes


def python_has_no_headers():
    import sysconfig

    import triton

    with tempfile.TemporaryDirectory() as folder:
        triton.knobs.cache.dir = folder
        with mock.patch.object(sysconfig, "get_paths", lambda **_: {"include": folder}):
            assert_reference_serves("Python.h", "python3-dev")


def triton_does_not_import():
    with mock.patch.dict(sys.modules, {"triton.language.extra.cuda": None}):
        assert_reference_serves("triton.language.extra.cuda", "torch")


def a_feature_is_faulty(defect, feature):
    """On a card of its own, since the result is remembered."""
    defect, feature = defect.replace("_", " "), feature.replace("_", " ")
    card.name = f"Stand-in H100 {random.random()}"
    options = {"quantization": "int4"} if feature == "inline assembly" else {}
    options |= offloading("dense", 0.3) if feature == "pinned reads" else {}
    if defect == "unloadable tiles":
        card.hooks["ModuleLoadData"] = refuse(
            "INVALID_IMAGE", lambda kernel: "tensor<64x64xf32>" in kernel.text and kernel.name == "matmul"
        )
    card.defects.add(defect)
    launches = []
    for _ in range(2):
        card.calls.clear()
        with start(**options) as engine:
            launches.append(card.calls["LaunchKernelEx"])
            findings = backend_of(engine).findings
            assert sorted(each.name for each in findings) == sorted(FEATURES)
            assert [each.name for each in findings if each.status == "failed"] == [feature]
            found = assert_load_changes_no_bit(engine, (150, 9))
    assert launches[1] < launches[0]
    (warning,) = (each for each in warnings() if "host memory. " not in each)
    assert feature in warning
    assert_right(found, quantization=options.get("quantization"))


def the_self_test_is_remembered_by_device_driver_and_version():
    def launches():
        card.calls.clear()
        with start(quantization="int4", dtype="bfloat16") as engine:
            statuses = {each.name: each.status for each in backend_of(engine).findings}
            assert statuses == dict.fromkeys(FEATURES, "passed") | {"pinned reads": "skipped"}
            return card.calls["LaunchKernelEx"]

    card.name = f"Stand-in H100 {random.random()}"
    first = launches()
    assert launches() < first
    card.driver_version += 10
    assert launches() == first
    with mock.patch("triton.__version__", "9.9.9"):
        assert launches() == first


def the_doctor_tests_again():
    """A result that was remembered from a bad day must not stay in its report, nor turn a feature off for good."""
    options = ["--dtype=float16", "--max-step-tokens=144", "--max-context=400", "--max-running=4"]
    with (
        tempfile.TemporaryDirectory() as folder,  # so that other scenarios keep their results
        mock.patch("headrace.kernels.triton.remembered._folder", lambda: Path(folder)),
        mock.patch.multiple("headrace.sdk.bench.roofline", PROBE_FLOATS=1024, GPU_MATRIX_SIDE=16),
        contextlib.redirect_stdout(io.StringIO()) as report,
    ):
        card.defects.add("graphs")
        with start():
            assert warnings()
        card.defects.clear()
        main(["doctor", str(MODELS / "dense"), *options])
    print(report.getvalue())
    assert "CUDA 12.8" in report.getvalue() and "turned off" not in report.getvalue()


def the_rules_catch_faults():
    """Each is made on purpose, with our own kernels and graphs."""
    from headrace.kernels.triton.graphs import Graph
    from headrace.kernels.triton.launch import launch_on
    from headrace.kernels.triton.probes import relay
    from headrace.kernels.triton.tiles import Target

    def launch(grid=(1,)):
        return launch_on(Target(), relay, grid, out=out, x=x, offset=offset, TILE=16)

    def assert_caught(words, *steps):
        for step in steps:
            with contextlib.suppress(RuntimeError):
                step()
        assert any(words in each for each in card.violations), (words, card.violations)
        torch.cuda.synchronize()
        card.violations.clear()

    def on_the_side(step):
        with torch.cuda.stream(side):
            step()

    out, x, offset = (torch.zeros(16, dtype=dtype, device="cuda") for dtype in (torch.int32, torch.int32, torch.int64))
    side = torch.cuda.Stream()
    launch()()
    graph = Graph([launch()], side)
    assert not card.violations
    assert_caught("on another stream, in no order", x.zero_, lambda: on_the_side(graph))
    assert_caught("allocated during a capture", lambda: Graph([lambda: torch.empty(1, device="cuda")], side))
    assert_caught("waited for the device during", lambda: Graph([torch.cuda.current_stream().synchronize], side))
    assert_caught("torch does not know of the capture", lambda: Graph([x.zero_], side))
    assert_caught("has a grid of", launch((1, 65536)))
    assert_caught("outside every live allocation", launch((2,)))
    on_the_side(launch())
    out = None
    assert_caught("freed while relay may still be using it", card.leftovers)
    assert_caught("argument outside every live allocation", graph)
    assert card.leftovers()


if __name__ == "__main__":
    MODELS = Path(sys.argv[1])
    logging.getLogger("headrace").addHandler(log)
    globals()[sys.argv[2]](*sys.argv[3:])
    log.buffer.clear()
    gc.collect()
    assert not card.leftovers() and not card.busy_streams, (card.leftovers(), card.busy_streams)
