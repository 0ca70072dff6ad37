"""One answer comes from one set of weights, whatever happens to the checkpoint's files or to an update."""

import asyncio
import itertools
import os
import shutil
import signal
from unittest import mock

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import AsyncEngine, Engine, InvalidConfig, InvalidRequest, ModelError
from headrace.models.checkpoints import tensor_files, tensors
from tests.checkpoints import random_prompts, variant
from tests.support import bits, loaded, paused, run_python, until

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
}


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
        descriptors, spool = psutil.Process().num_fds(), loaded(engine).weights._spool.file()
        size = os.fstat(spool.fileno()).st_size
        for _ in range(3):
            for name, tensor in load_file(newer).items():
                engine.update_weights({name: tensor})
        assert psutil.Process().num_fds() <= descriptors and os.fstat(spool.fileno()).st_size < 2 * size
        engine.sleep()
        engine.wake()
        assert answer(engine) == expected


def test_a_full_disk_or_a_failing_trainer_changes_nothing(tiny, newer):
    def trainer():
        yield from list(load_file(newer).items())[:3]
        raise KeyError("a shard")

    with Engine(tiny, device="cpu", prefix_cache=False) as engine:
        expected = answer(engine)
        with mock.patch("os.pwrite", side_effect=OSError(28, "No space left")), pytest.raises(ModelError, match="room"):
            engine.update_weights(load_file(newer))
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
    endless = ((f"layer{number}", torch.ones(1)) for number in taken)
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
