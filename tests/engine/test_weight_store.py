"""One answer comes from one set of weights, whatever happens to the checkpoint's files or to an update."""

import asyncio
import contextlib
import errno
import itertools
import mmap
import os
import shutil
import signal
import sys
import tempfile
from typing import Literal
from unittest import mock

import psutil
import pydantic
import pytest
import torch
from safetensors.torch import load_file, save_file

import headrace
from headrace import AsyncEngine, Engine, InvalidConfig, InvalidRequest, ModelError
from headrace.engine.devices.runner import Runner
from headrace.engine.weights.spool import Spool
from headrace.models.checkpoints import tensor_files, tensors
from tests.checkpoints import random_prompts, save_random, variant
from tests.models.adapters import save_adapter
from tests.models.encoders import save_pooled
from tests.support import bits, loaded, paused, run_python, slowed, until

SAMPLING = {"max_tokens": 3, "ignore_eos": True, "logprobs": True, "seed": 1}
(PROMPT,) = random_prompts(1, 37, 37)


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def newer(tiny, tmp_path):
    folder = variant(tiny, tmp_path / "newer", lambda weights: [each.mul_(0.9) for each in weights.values()])
    return folder / "model.safetensors"


def answer(engine):
    return bits([engine.generate(PROMPT, **SAMPLING)])


def overwrite_keeping_its_time(file, newer):
    before = file.stat()
    file.write_bytes(newer.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "replaced": lambda file, newer: os.replace(shutil.copy(newer, file.with_name("next")), file),
    "overwritten in disguise": overwrite_keeping_its_time,
    "truncated": lambda file, newer: os.truncate(file, 100),
    "deleted": lambda file, newer: file.unlink(),
}


def changing_at_read(number, change):
    reads, read = itertools.count(), tensor_files.CheckpointFile.read

    def read_after_change(file, part):
        if next(reads) == number:
            change()
        return read(file, part)

    return mock.patch.object(tensor_files.CheckpointFile, "read", read_after_change)


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_at_any_read_of_waking_is_refused_until_a_copy_is_put_back(tiny, model, newer, change):
    file = model / "model.safetensors"
    with Engine(model, device="cpu") as engine:
        expected = answer(engine)
        engine.sleep()
        for number in range(len(load_file(newer))):
            with (
                changing_at_read(number, lambda: CHANGES[change](file, newer)),
                pytest.raises(ModelError, match="changed while it slept"),
            ):
                engine.wake()
            shutil.copyfile(tiny / file.name, file)
        engine.wake()
        assert answer(engine) == expected


@contextlib.contextmanager
def at_call(number, action, functions=((os, "preadv"), (os, "pwrite"), (os, "stat"), (tempfile, "TemporaryFile"))):
    """Acts before one of the file system calls. Yields a mock that says whether there were that many."""
    calls, action = itertools.count(), mock.Mock(side_effect=action)

    def watched(function):
        def call(*arguments, **keywords):
            if next(calls) == number:
                action()
            return function(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as patches:
        for module, name in functions:
            patches.enter_context(mock.patch.object(module, name, watched(getattr(module, name))))
        yield action


def some_of(file, *parts):
    return {name: tensor for name, tensor in load_file(file).items() if any(part in name for part in parts)}


def answer_with(tiny, folder, updated):
    with Engine(variant(tiny, folder, lambda weights: weights.update(updated)), device="cpu") as engine:
        return answer(engine)


@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_at_any_point_of_an_update_leaves_the_old_weights_or_the_new(tiny, newer, tmp_path, change):
    """The update is partial, and the query's matrix is fused with the key's and the value's."""
    file, updated = tmp_path / "model/model.safetensors", some_of(newer, "0.self_attn.q_proj", "model.norm")
    old, new, outcomes = answer_with(tiny, file.parent, {}), answer_with(tiny, tmp_path / "new", updated), set()
    for number in itertools.count(list(CHANGES).index(change), 3):
        shutil.copyfile(tiny / file.name, file)
        with Engine(file.parent, device="cpu", prefix_cache=False) as engine:
            try:
                with at_call(number, lambda: CHANGES[change](file, newer)) as changed:
                    engine.update_weights(updated)
                expected = new
            except ModelError as error:
                assert "Nothing was updated" in str(error)
                expected = old
            assert answer(engine) == expected
            engine.sleep()
            engine.wake()
            assert answer(engine) == expected
        if not changed.called:
            break
        outcomes.add(expected is new)
    assert outcomes == {False, True}


@pytest.mark.parametrize(("change", "sleeps"), [*zip(CHANGES, itertools.cycle([False, True]))])
def test_whole_layers_are_updated_after_the_files_have_changed(tiny, model, newer, tmp_path, change, sleeps):
    layers = some_of(newer, "layers.0."), some_of(newer, "lm_head")
    with Engine(model, device="cpu") as engine:
        CHANGES[change](model / newer.name, newer)
        if sleeps:
            engine.sleep()
        for layer in layers:
            engine.update_weights(layer)
        engine.wake()
        assert answer(engine) == answer_with(tiny, tmp_path / "new", layers[0] | layers[1])


def test_a_partial_update_refuses_a_file_in_disguise_and_takes_a_restored_copy(
    tiny, model, newer, tmp_path, monkeypatch
):
    monkeypatch.setattr("headrace.kernels.weights.CHUNK_ELEMENTS", 1)  # so that no tensor has been read in one piece
    updated = some_of(newer, "gate_proj")
    with Engine(model, device="cpu") as engine:
        overwrite_keeping_its_time(model / newer.name, newer)
        with pytest.raises(ModelError, match="whole layer in one call"):
            engine.update_weights(updated)
        CHANGES["replaced"](model / newer.name, tiny / newer.name)
        engine.update_weights(updated)
        assert answer(engine) == answer_with(tiny, tmp_path / "new", updated)


async def test_updates_that_are_staged_at_once_do_not_undo_each_other(engine, tiny, newer, tmp_path):
    store, parts = loaded(engine).weights, [some_of(newer, "k_proj"), some_of(newer, "q_proj")]
    for new in [store.stage(part, lambda: None) for part in parts]:
        await engine.session.between_steps(lambda: store.update(new))  # noqa: B023
    expected = await asyncio.to_thread(answer_with, tiny, tmp_path / "new", parts[0] | parts[1])
    assert bits([await engine.generate(PROMPT, **SAMPLING)]) == expected


@pytest.mark.parametrize(("model_type", "changes"), [("llama", CHANGES), ("starcoder2", ["replaced", "deleted"])])
def test_a_file_that_changes_at_any_point_of_sleeping_or_waking_gives_no_other_answer(tmp_path, model_type, changes):
    """transformers maps the file while it reads it, so there it is never changed in place."""
    original = save_random(model_type, tmp_path / "original")
    newer = variant(original, tmp_path / "newer", lambda weights: [each.mul_(0.9) for each in weights.values()])
    file, refusals = shutil.copytree(original, tmp_path / "model") / "model.safetensors", 0
    with Engine(file.parent, device="cpu") as engine:
        expected = answer(engine)
        for number, change in zip(itertools.count(), itertools.cycle(map(CHANGES.get, changes))):
            with at_call(number + number**2 // 8, lambda: change(file, newer / file.name)) as changed:  # noqa: B023
                engine.sleep()
                try:
                    engine.wake()
                except ModelError as error:
                    assert "changed while it slept" in str(error)
                    refusals += 1
            CHANGES["replaced"](file, original / file.name)
            engine.wake()
            assert answer(engine) == expected
            if not changed.called:
                break
    assert 0 < refusals < number


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_model_that_runs_through_transformers_wakes_only_from_the_content_that_it_loaded(tmp_path, name):
    model = save_random("starcoder2", tmp_path / "model")
    original = shutil.copy(model / name, tmp_path)
    other = variant(model, tmp_path / "other", hidden_act="relu") / name
    if name == "model.safetensors":  # only its last value differs
        other.write_bytes(other.read_bytes()[:-4] + bytes(4))
    with Engine(model, device="cpu") as engine:
        expected = answer(engine)
        engine.sleep()
        overwrite_keeping_its_time(model / name, other)
        with pytest.raises(ModelError, match="changed while it slept"):
            engine.wake()
        shutil.copy(original, model)
        engine.wake()
        shutil.copy(other, model)
        engine.sleep()
        engine.wake()
        assert answer(engine) == expected


def test_a_disk_that_fills_at_any_write_changes_nothing_and_its_space_is_given_back(tiny, newer, tmp_path):
    def fill():
        raise OSError(errno.ENOSPC, "No space left on device")

    updated, writes = some_of(newer, "layers.0.mlp", "q_proj"), ((os, "pwrite"), (tempfile, "TemporaryFile"))
    with Engine(tiny, device="cpu", prefix_cache=False, swap_dir=tmp_path / "swap") as engine:
        old, spool = answer(engine), loaded(engine).weights._stager._spool
        with at_call(0, fill, writes):
            engine.sleep()
            engine.wake()
        for number in itertools.count():
            try:
                with at_call(number, fill, writes):
                    engine.update_weights(updated)
                break
            except ModelError as error:
                assert "room" in str(error)
                assert answer(engine) == old
                assert not os.pread(spool.file().fileno(), 2**22, 0).strip(b"\0") or sys.platform != "linux"
        assert number > len(updated) and answer(engine) == answer_with(tiny, tmp_path / "new", updated)


def test_a_region_whose_write_failed_is_used_again_and_a_forked_child_frees_none(tmp_path):
    with contextlib.closing(Spool(tmp_path)) as spool:
        first = spool.write(memoryview(b"first"))
        with mock.patch("os.pwrite", side_effect=OSError), contextlib.suppress(OSError):
            spool.write(memoryview(b"lost"))
        assert spool.write(memoryview(b"second")).region.start == mmap.ALLOCATIONGRANULARITY
        with mock.patch("os.getpid", return_value=os.getpid() + 1):
            del first
        assert os.pread(spool.file().fileno(), 5, 0) == b"first"


@pytest.mark.parametrize("change", ["vanishes", "is half written"])
def test_an_adapter_loads_whatever_has_become_of_the_models_folder(tiny, model, tmp_path, change):
    adapter = save_adapter(tiny, tmp_path / "adapter")
    with Engine(model, device="cpu") as engine:
        shutil.rmtree(model) if change == "vanishes" else os.truncate(model / "config.json", 20)
        engine.load_adapter("a", adapter)
        expected = bits([engine.generate(PROMPT, adapter="a", **SAMPLING)])
        shutil.rmtree(adapter)
        engine.sleep()
        engine.wake()
        assert bits([engine.generate(PROMPT, adapter="a", **SAMPLING)]) == expected != answer(engine)


def test_a_file_that_is_replaced_before_the_other_ranks_may_have_opened_it_is_refused(model, newer):
    load = Runner.load

    def load_and_replace(*arguments):
        load(*arguments)
        CHANGES["replaced"](model / newer.name, newer)

    with mock.patch.object(Runner, "load", load_and_replace), pytest.raises(ModelError, match="has changed"):
        Engine(model, device="cpu").start()


def test_a_file_that_is_replaced_while_the_engine_starts_is_refused(model, newer):
    replacing = changing_at_read(30, lambda: CHANGES["replaced"](model / "model.safetensors", newer))
    with replacing, pytest.raises(ModelError, match="has changed"):
        Engine(model, device="cpu").start()


def test_every_rank_checks_what_it_reads_and_a_refused_wake_leaves_them_all_asleep(tiny, model, newer):
    file = model / "model.safetensors"
    with Engine(model, device="cpu", tensor_parallel=2) as engine:
        expected = answer(engine)
        engine.sleep()
        with changing_at_read(0, file.unlink), pytest.raises(ModelError, match="changed while it slept"):
            engine.wake()  # the other rank has woken by then
        shutil.copyfile(newer, file)
        with pytest.raises(ModelError, match="changed while it slept"):
            engine.wake()
        shutil.copyfile(tiny / file.name, file)
        engine.wake()
        assert answer(engine) == expected


def test_a_batch_job_is_stamped_with_the_weights_that_answer_it(model, newer, tmp_path):
    job = tmp_path / "in.txt", tmp_path / "out.jsonl"
    job[0].write_text("The\n")
    with Engine(model, device="cpu") as engine:
        moved = model.rename(tmp_path / "moved")
        assert engine.run_batch(*job, max_tokens=1).errors == 0
    shutil.copyfile(newer, moved / newer.name)
    with Engine(moved, device="cpu") as engine, pytest.raises(InvalidConfig, match="other weights"):
        engine.run_batch(*job, max_tokens=1)


def test_narrow_slices_equal_the_tensors_and_read_the_file_only_a_few_times(tmp_path, monkeypatch):
    whole = torch.arange(700 * 1000, dtype=torch.float32).view(700, 1000)
    save_file({"weight": whole}, tmp_path / "one.safetensors")
    monkeypatch.setattr(tensors, "_BAND_BYTES", 1_000_000)
    stored = tensors.open_file(tmp_path / "one.safetensors")["weight"]
    with mock.patch.object(stored.file, "read", wraps=stored.file.read) as read:
        slices = [stored.read(slice(5, None), slice(left, left + 30)) for left in range(0, 1000, 30)]
    assert torch.equal(torch.cat(slices, dim=1), whole[5:]) and read.call_count == 3


CALLS = {
    "classify": lambda engine: engine.classify(PROMPT, [f"{letter} label" for letter in "abcdefghijklmnopqrstuvwxyz"]),
    "sample": lambda engine: sampled(engine),
    "choices over HTTP": lambda engine: choices(engine),
}


async def choices(engine):
    reply = await headrace.openai_client(engine).chat.completions.create(
        model="m", messages=[{"role": "user", "content": "The"}], n=8, seed=0, max_tokens=3, logprobs=True,
        tools=[{"type": "function", "function": {"name": "f"}}], tool_choice="none",
    )  # fmt: skip
    return [[each.logprob for each in choice.logprobs.content] for choice in reply.choices]


async def sampled(engine):
    return bits(await engine.sample(PROMPT, 24, **SAMPLING))


@pytest.mark.parametrize("sleeps", [False, True])
@pytest.mark.parametrize("call", CALLS)
async def test_a_call_of_many_requests_ends_on_the_weights_that_it_began_on(tiny, newer, call, sleeps):
    """The call's later requests must get past a queue that is full of requests which wait for the update."""
    async with AsyncEngine(newer.parent, device="cpu") as engine:
        new, new_answer = await CALLS[call](engine), bits([await engine.generate(PROMPT, **SAMPLING)])
    async with AsyncEngine(tiny, device="cpu", max_running=2, max_queued=2) as engine:
        old, inside = await CALLS[call](engine), loaded(engine)
        with paused(engine) as held:
            during = asyncio.create_task(CALLS[call](engine))
            await until(held.is_set)
            change = engine.sleep() if sleeps else engine.update_weights(load_file(newer))
            with mock.patch.object(engine.session._service, "run_between_steps") as post:
                change = asyncio.create_task(change)
                await until(lambda: post.called)
            engine.session._service.run_between_steps(*post.call_args.args)
            later = [asyncio.create_task(engine.generate(PROMPT, priority=-9, **SAMPLING)) for _ in range(3)]
            await asyncio.sleep(0.01)
        await change
        if sleeps:
            await engine.update_weights(load_file(newer))
            assert inside.weights.version == 0
            await engine.wake()
        assert await during == old != new
        assert bits(await asyncio.gather(*later)) == 3 * new_answer
        assert await CALLS[call](engine) == new


async def test_a_list_of_texts_is_embedded_on_one_set_of_weights(tmp_path):
    model = save_pooled("bert", tmp_path)
    updated = {name: 0.9 * tensor for name, tensor in load_file(model / "model.safetensors").items()}
    async with AsyncEngine(model, device="cpu", max_running=1) as engine:
        old = await engine.embed("The")
        with slowed(engine):
            call = asyncio.create_task(engine.embed(["The"] * 200))
            await until(lambda: engine.stats().finished > 1)
            await engine.update_weights(updated)
        assert (await call == old).all() and (await engine.embed("The") != old).any()


async def test_a_callers_own_code_may_await_an_update_in_the_middle_of_a_bulk_call(engine, newer):
    updated, loop = some_of(newer, "model.norm"), asyncio.get_running_loop()

    async def prompts():
        yield "The"
        await until(lambda: engine.stats().finished)
        await engine.update_weights(updated)
        yield "The"

    class Checked(pydantic.RootModel[Literal["a"]]):
        def model_post_init(self, context):
            asyncio.run_coroutine_threadsafe(engine.update_weights(updated), loop).result(20)

    async def calls():
        await engine.generate_many(prompts(), max_tokens=1)
        async for _ in engine.map(["The"] * 2, window=1, max_tokens=1):
            await engine.update_weights(updated)
        await engine.generate_many(["The"], schema=Checked, max_tokens=20)

    await asyncio.wait_for(calls(), 30)
    assert loaded(engine).weights.version == 4


async def test_a_cancelled_call_lets_an_update_go_ahead(engine, newer):
    call = asyncio.create_task(engine.sample(PROMPT, 4, max_tokens=8000, ignore_eos=True))
    await until(lambda: engine.stats().generated_tokens)
    update = asyncio.create_task(engine.update_weights(load_file(newer)))
    call.cancel()
    await update
    assert loaded(engine).weights.version == 1


def test_updates_share_one_file_whose_space_is_reused(tiny, newer, tmp_path):
    with Engine(newer.parent, device="cpu") as engine:
        expected = answer(engine)
    with Engine(tiny, device="cpu") as engine:
        engine.update_weights(load_file(tiny / newer.name))
        descriptors, spool = psutil.Process().num_fds(), loaded(engine).weights._stager._spool.file()
        size = os.fstat(spool.fileno()).st_size
        for _ in range(3):
            for name, tensor in load_file(newer).items():
                engine.update_weights({name: tensor})
        assert psutil.Process().num_fds() <= descriptors and os.fstat(spool.fileno()).st_size < 2 * size
        engine.sleep()
        engine.wake()
        assert answer(engine) == expected


def test_a_failing_trainer_changes_nothing(tiny, newer):
    def trainer():
        yield from list(load_file(newer).items())[:3]
        raise KeyError("a shard")

    with Engine(tiny, device="cpu", prefix_cache=False) as engine:
        expected = answer(engine)
        with pytest.raises(InvalidRequest, match="a shard"):
            engine.update_weights(trainer())
        assert answer(engine) == expected


def test_updated_tensors_leave_no_file_behind_a_killed_process(tiny, tmp_path):
    result = run_python(f"""
        import os, signal, headrace
        from safetensors.torch import load_file
        with headrace.Engine({str(tiny)!r}, device="cpu", swap_dir={str(tmp_path)!r}) as engine:
            engine.update_weights(load_file({str(tiny / "model.safetensors")!r}))
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert result.returncode == -signal.SIGKILL and not os.listdir(tmp_path)


async def test_a_cancelled_update_stops_reading_the_trainers_tensors(engine):
    taken = itertools.count()
    endless = ((f"visual.layer{number}", torch.ones(1)) for number in taken)
    with mock.patch("headrace.sdk.session.for_the_caller", side_effect=lambda error: error) as ended:
        update = asyncio.create_task(engine.update_weights(endless))
        await until(lambda: next(taken) > 1000)
        update.cancel()
        await until(lambda: ended.called)
    assert "cancelled" in str(ended.call_args.args[0])


async def test_relative_paths_survive_a_change_of_directory(model, tmp_path, newer, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with AsyncEngine("model", device="cpu", swap_dir="swap") as engine:
        await engine.sleep()
        monkeypatch.chdir(model)
        await engine.wake()
        await engine.update_weights(load_file(newer))
