"""What holds for text holds for images: the same answer under any load, shared work, bounded memory and a plan."""

import asyncio
import gc
import json
import random
import shutil
import threading
import time
import weakref
from unittest import mock

import peft
import pytest
import torch
from PIL import Image, ImageFile
from safetensors.torch import load_file, save_file

from headrace import AsyncEngine, InvalidRequest, Request, RequestFailed, SamplingParams, plan
from headrace.engine.images import decoding
from headrace.kernels.ops import Attention
from tests import checkpoints
from tests.checkpoints import TRITON
from tests.engine.test_invariance import STYLES, answers
from tests.models import vision
from tests.models.adapters import base_model, save_adapter
from tests.models.vision import CONVERSATION, PLAIN_REPLY, ask, encoded, picture
from tests.real_configs import save_seeing
from tests.support import LONG, before_forward, bits, emptied, step_loop, until


def requests(count, max_tokens):
    """Some share an image, some only its size, and some have none. Text of any length shifts them within a page."""
    rng, batch = random.Random(0), []
    for index in range(count):
        images = [picture(*rng.choice([(40, 40), (70, 25)]), seed=rng.randrange(2)) for _ in range(index % 3)]
        items = ["x" * rng.choice([0, 0, 7, 11]), *images, "the dog " * rng.randint(1, 4)]
        options = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": True, **STYLES[index % 4]}
        batch.append(Request(ask(*filter(None, items)), SamplingParams(seed=index, **options)))
    return batch


@pytest.mark.parametrize("numerics", [{}, {"quantization": "int4", "kv_dtype": "int8"}])
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3"])
async def test_an_image_gets_the_same_bits_under_any_load(seeing, name, numerics):
    model, batch, options = seeing(name), requests(12, 130), {"backend": "native", **numerics}
    two_words = {"logit_bias": {5: 20, 6: 19}, "max_tokens": 130, "logprobs": True}  # so that some drafts are right
    batch.insert(0, Request(ask(picture(40, 40)), SamplingParams(seed=0, **two_words)))
    alone, _ = await answers(model, batch, **options, max_running=1, prefix_cache=False, speculation="off")
    assert len({repr(each) for each in alone}) == len(batch)

    together, stats = await answers(model, batch, **options, threads=1, runs_ahead=name != "qwen3_5")
    assert together == alone and stats.cached_tokens > 0
    chunked, stats = await answers(model, batch, **options, max_step_tokens=7, threads=3)
    assert chunked == alone and stats.computed_tokens <= 7 * stats.steps + 70 * 13
    drafted, stats = await answers(model, batch[:3], **options, speculation="ngram")
    assert drafted == alone[:3] and stats.accepted_tokens > 0
    swapped, stats = await answers(model, batch, **options, kv_cache_tokens=512, preemption="swap")
    assert swapped == alone and stats.swap_outs > 0
    tight = {"kv_cache_tokens": 512, "preemption": "recompute", "prefix_cache": False}
    recomputed, stats = await answers(model, batch, **options, **tight)
    assert recomputed == alone and stats.recomputed_tokens > 0


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
async def test_triton_gives_an_image_the_same_bits_under_any_load(seeing, name, dot_as_on_a_gpu):
    model, batch = seeing(name), requests(2, 3)
    alone, _ = await answers(model, batch, **TRITON, max_running=1, prefix_cache=False)
    together, _ = await answers(model, batch, **TRITON, max_step_tokens=30, runs_ahead=True)
    assert together == alone


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5", "gemma3"])
async def test_two_images_share_no_prefix_wherever_in_a_page_they_begin(seeing, name):
    one, other = picture(40, 40), picture(40, 40)
    other.putpixel((39, 39), (255, 0, 0))
    async with AsyncEngine(seeing(name)) as engine, AsyncEngine(seeing(name), prefix_cache=False) as fresh:
        for offset in range(1, 18):
            first = await engine.generate(ask("~" * offset, one), **PLAIN_REPLY)
            as_ids = await engine.generate(first.prompt_token_ids, **PLAIN_REPLY)
            second = await engine.generate(ask("~" * offset, other), **PLAIN_REPLY)
            assert max(each.usage.cached_tokens for each in (as_ids, second)) <= first.prompt_token_ids.index(
                vision.IMAGE
            )
            assert (
                bits([second]) == bits([await fresh.generate(ask("~" * offset, other), **PLAIN_REPLY)]) != bits([first])
            )


async def test_a_prefix_hit_within_an_image_that_attends_both_ways_changes_no_bit(seeing):
    messages = ask(picture(40, 40), "What?")
    async with AsyncEngine(seeing("gemma3")) as engine:
        first = await engine.generate(messages, **PLAIN_REPLY)
        pool = step_loop(engine).scheduler.cache.pool
        find, keys = pool.find, []

        def only_two_pages(kind, key):
            keys.extend({key} - set(keys))
            return find(kind, key) if keys.index(key) < 2 else None

        with mock.patch.object(pool, "find", only_two_pages), mock.patch.object(pool, "branches", return_value=[]):
            second = await engine.generate(messages, **PLAIN_REPLY)
    assert second.usage.cached_tokens == 32 and first.prompt_token_ids[31:33] == [vision.IMAGE] * 2
    assert bits([second]) == bits([first])


async def test_an_image_is_encoded_once_for_all_its_questions(seeing):
    image = encoded(picture(40, 40))
    async with AsyncEngine(seeing("qwen3_vl")) as engine:
        await engine.sample(ask(image, "One?"), 5, max_tokens=2)
        assert engine.stats().encoded_image_tokens == 25
        again = await engine.generate(ask(image, "Two?"), max_tokens=2)
        assert again.usage.cached_tokens > 25
        await engine.classify(ask("A question that comes first?", image), ["yes", "no"])
        assert engine.stats().encoded_image_tokens == 25
        await engine.generate(ask(image, "Two?"), max_tokens=2, cache_salt="another user")
        assert engine.stats().encoded_image_tokens == 50


async def test_features_keep_to_their_room_and_a_prompt_with_more_images_still_runs(seeing):
    prompts = [ask(*(picture(64, 64, 10 * request + seed) for seed in range(6))) for request in range(3)]
    async with AsyncEngine(seeing("qwen3_vl")) as engine:
        expected = await engine.generate_many(prompts, **PLAIN_REPLY)
    with mock.patch("headrace.engine.devices.vision._SPARE_FEATURES", 0):
        async with AsyncEngine(seeing("qwen3_vl")) as engine:
            features, held = step_loop(engine).encoder.features, []
            with before_forward(engine, lambda spans: held.append(sum(map(len, features.values())))):
                assert bits(await engine.generate_many(prompts, **PLAIN_REPLY)) == bits(expected)
            assert 64 <= max(held) <= engine.plan.max_image_tokens < 2 * 64


async def test_a_stream_goes_on_while_a_large_image_is_decoded_and_encoded(seeing):
    may_decode, decode, events = threading.Event(), decoding.decode, []
    async with AsyncEngine(seeing("qwen3_vl"), max_step_tokens=32, speculation="off") as engine:
        backend = step_loop(engine).encoder._runner.backend
        run = backend.forward_stage
        has_layer = [any(isinstance(op, Attention) for op in ops) for ops, _ in backend.recording.segments()]
        backend.forward_stage = lambda span, stage: (events.append("e" * has_layer[stage]), run(span, stage))
        with (
            mock.patch.object(decoding, "decode", lambda given: (may_decode.wait(60), decode(given))[1]),
            before_forward(engine, lambda spans: (events.append(" "), time.sleep(0.005))),
        ):
            async with engine.stream("Go", **LONG | {"max_tokens": 2000}) as stream:
                await anext(stream)
                seen = asyncio.ensure_future(engine.generate(ask(encoded(picture(64, 64))), max_tokens=1))
                await until(lambda: step_loop(engine).encoder._decoded)
                steps = len(events)
                await until(lambda: len(events) > steps + 20)
                may_decode.set()
                await seen
    bursts = list(map(len, "".join(events).split()))
    assert bursts == [1] * 3 * 4  # three layers, each in four chunks of 64 patches


async def test_the_loop_sleeps_while_it_waits_for_a_decoder_and_a_timeout_still_comes(seeing):
    release = threading.Event()
    async with AsyncEngine(seeing("idefics3")) as engine:
        loop = step_loop(engine)
        await engine.generate(ask(picture(9, 9)), max_tokens=1)  # the first chat is slow to prepare
        with (
            mock.patch.object(decoding, "decode", lambda given: release.wait(60)),
            mock.patch.object(loop, "step", wraps=loop.step) as step,
        ):
            with pytest.raises(TimeoutError, match="while images were being encoded"):
                await engine.generate(ask(encoded(picture(30, 30))), timeout=2)
            release.set()
        assert step.call_count < 10
        await emptied(engine)
        assert not loop.encoder._decoded


async def test_only_worker_threads_decode(seeing, tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded(picture(30, 30)))
    threads, load = set(), ImageFile.ImageFile.load
    async with AsyncEngine(seeing("idefics3")) as engine:
        with mock.patch.object(
            ImageFile.ImageFile, "load", lambda image: (threads.add(threading.current_thread().name), load(image))[1]
        ):
            with Image.open(path) as opened:
                stream = engine.stream(ask(opened, path, path.read_bytes()), max_tokens=1)
            assert [token async for token in stream]
    assert threads == {"headrace-prepare-large", "headrace-images"}


async def test_map_holds_few_large_images_and_decodes_fewer(seeing):
    read = 0
    alive, decode = weakref.WeakValueDictionary(), decoding.decode

    def prompts():
        nonlocal read
        for read in range(1, 41):
            yield ask(picture(300, 300, read))

    with mock.patch("headrace.sdk.feed._WINDOW_SIZE", 8 * 4 * 300 * 300):
        async with AsyncEngine(seeing("idefics3")) as engine:
            encoder, decoded = step_loop(engine).encoder, []
            with (
                mock.patch.object(decoding, "decode", lambda given: decode(alive.setdefault(id(given), given))),
                before_forward(engine, lambda spans: decoded.append(len(encoder._decoded))),
            ):
                async for completion in engine.map(prompts(), max_tokens=2, ordered=True):
                    assert not completion.error and read - completion.index <= 8
            await emptied(engine)
            gc.collect()
            assert completion.index == 39 and max(decoded) == 2 and len(alive) <= 1


async def test_a_failure_in_the_encoder_ends_only_its_request(seeing):
    good, bad = ask(picture(40, 40)), ask(picture(24, 24))
    async with AsyncEngine(seeing("qwen3_vl"), prefix_cache=False) as engine:
        expected = await engine.generate(good, **PLAIN_REPLY)
        backend = step_loop(engine).encoder._runner.backend
        run = backend.forward_stage
        backend.forward_stage = lambda span, stage: run(span, stage + (len(span.tokens) == 36 and stage == 1) * 99)
        results = await engine.generate_many([bad, good, bad, good], **PLAIN_REPLY)
    assert [type(each.error) for each in results] == [RequestFailed, type(None)] * 2
    assert bits(results[1::2]) == bits([expected] * 2)


async def test_sleep_in_the_middle_of_encoding_changes_no_bit(seeing):
    async with AsyncEngine(seeing("qwen3_vl"), prefix_cache=False, max_step_tokens=16) as engine:
        expected = await engine.generate(CONVERSATION, **PLAIN_REPLY)
        backend, begun = step_loop(engine).encoder._runner.backend, threading.Event()
        run = backend.forward_stage
        backend.forward_stage = lambda span, stage: (run(span, stage), begun.set(), threading.Event().wait(0.02))
        running = asyncio.ensure_future(engine.generate(CONVERSATION, **PLAIN_REPLY))
        await until(begun.is_set)
        await engine.sleep()
        assert not running.done()
        await engine.wake()
        assert bits([await running]) == bits([expected])


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4_small", "mistral3"])
async def test_an_update_reaches_the_encoder_and_forgets_its_features(seeing, tmp_path, name):
    model = base_model(seeing(name))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.8)
    async with AsyncEngine(shutil.copytree(seeing(name), tmp_path / "model"), dtype="float32") as engine:
        await engine.generate(CONVERSATION, **PLAIN_REPLY)
        shutil.rmtree(tmp_path / "model")
        await engine.update_weights(model.state_dict().items())
        completion = await engine.generate(CONVERSATION, **PLAIN_REPLY)
    assert vision.error_against(name, seeing(name), CONVERSATION, completion, model) < 2e-4


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4_small", "mistral3"])
async def test_an_adapter_updates_the_encoder_too(seeing, tmp_path, name):
    folder = seeing(name)
    layers = [own for own, each in base_model(folder).named_modules() if type(each) is torch.nn.Linear]
    whole = save_adapter(folder, tmp_path / "whole", target_modules=[own for own in layers if "lm_head" not in own])
    text = shutil.copytree(whole, tmp_path / "text")
    tensors = load_file(whole / "adapter_model.safetensors")
    text_only = {key: value for key, value in tensors.items() if "language_model" in key or "text_model" in key}
    save_file(text_only, text / "adapter_model.safetensors")
    async with AsyncEngine(folder, dtype="float32", adapters={"text": text}) as engine:
        await engine.load_adapter("whole", whole)
        found = [await engine.generate(CONVERSATION, adapter=each, **PLAIN_REPLY) for each in ("text", "whole", None)]
    assert len({repr(each.logprobs) for each in found}) == 3
    oracle = peft.PeftModel.from_pretrained(base_model(folder), whole).eval()
    assert vision.error_against(name, folder, CONVERSATION, found[1], oracle) < 2e-4
    assert vision.error_against(name, folder, CONVERSATION, found[2]) < 2e-4


async def test_an_adapter_on_a_convolution_serves_text_and_refuses_images(seeing, tmp_path):
    adapter = save_adapter(seeing("gemma3"), tmp_path, target_modules=["q_proj", "patch_embedding"])
    async with AsyncEngine(seeing("gemma3"), adapters={"a": adapter}) as engine:
        assert (await engine.generate("The dog", adapter="a", max_tokens=1)).token_ids
        with pytest.raises(InvalidRequest, match=r"can't be used with images.*patch_embedding"):
            await engine.generate(ask(picture(9, 9)), adapter="a")


async def test_images_run_on_two_ranks(seeing):
    async with AsyncEngine(seeing("qwen3_vl"), device="cpu", dtype="float32", tensor_parallel=2) as engine:
        completion = await engine.generate(CONVERSATION, **PLAIN_REPLY)
    assert vision.error_against("qwen3_vl", seeing("qwen3_vl"), CONVERSATION, completion) < 2e-4


async def test_a_draft_model_changes_no_bit(seeing):
    model, batch = seeing("qwen3_vl"), requests(3, 20)
    expected, _ = await answers(model, batch, speculation="off")
    found, stats = await answers(model, batch, speculation="ngram", draft_model=model)
    assert found == expected and stats.accepted_tokens > 0


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
async def test_text_has_the_same_bits_with_images_off(seeing, name):
    batch = requests(1, 40)
    assert (await answers(seeing(name), batch))[0] == (await answers(seeing(name), batch, images="off"))[0]
    async with AsyncEngine(seeing(name), images="off") as engine:
        assert engine.plan.vision_bytes == engine.plan.max_image_tokens == 0
        with pytest.raises(InvalidRequest, match='images="off"'):
            await engine.generate(CONVERSATION)


def test_the_plan_counts_the_encoders_weights(seeing):
    folder = seeing("qwen3_vl")
    options = {"backend": "reference", "device": "cpu"}
    seen, blind = plan(folder, **options), plan(folder, **options, images="off")
    stored = sum(each.nbytes for name, each in load_file(folder / "model.safetensors").items() if "visual" in name)
    assert stored <= seen.weights_bytes - blind.weights_bytes < 1.01 * stored
    assert (
        stored
        < seen.vision_bytes
        <= seen.weights_bytes + seen.scratch_bytes - blind.weights_bytes - blind.scratch_bytes
    )
    assert "vision encoder" in str(seen) and "vision" not in str(blind)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["qwen3-vl-8b", "gemma-3-4b"])
def test_images_never_cost_a_model_its_start_or_half_its_context(tmp_path, name, device):
    folder, largest = save_seeing(name, tmp_path), []
    options = {"device": device, "offload": "off"}
    weights = plan(folder, **options, images="off", memory_limit="80GiB").weights_bytes
    for extra in (0.5, 1.5, 4, 40):
        options["memory_limit"] = weights + int(extra * 2**30)
        seen, blind = plan(folder, **options), plan(folder, **options, images="off")
        assert seen.total_bytes <= options["memory_limit"] and 2 * seen.max_context >= blind.max_context
        assert bool(seen.vision_bytes) != any("left out for lack of memory" in note for note in seen.notes)
        largest.append(seen.max_image_tokens)
    assert largest == sorted(largest) and largest[0] == 0 and largest[-1] == (256 if "gemma" in name else 16384)


def test_an_offloaded_or_quantized_model_plans_its_whole_encoder(tmp_path):
    options = {"device": "cuda", "host_memory_limit": "99GiB"}
    whole = plan(save_seeing("qwen3-vl-8b", tmp_path), **options, memory_limit="80GiB")
    offloaded = plan(tmp_path, **options, memory_limit="14GiB")
    assert offloaded.offloaded_bytes and offloaded.max_image_tokens > 4096
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    quantized = plan(tmp_path, **options, memory_limit="80GiB")
    assert quantized.weights_bytes < whole.weights_bytes and quantized.vision_bytes == whole.vision_bytes


async def test_an_image_past_the_plans_room_is_refused(seeing):
    async with AsyncEngine(seeing("qwen3_vl"), max_context=60) as engine:
        with pytest.raises(InvalidRequest, match="64 tokens, and the memory plan has room to encode 60"):
            await engine.generate(ask(picture(64, 64)))
        assert (await engine.generate(ask(picture(16, 16)), max_tokens=1)).token_ids[0] < checkpoints.VOCABULARY
