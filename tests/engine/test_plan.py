import json
import logging
import re

import pytest
import torch
import transformers

import headrace
from headrace import AsyncEngine, InsufficientMemory, InvalidConfig, ModelError
from headrace.engine.devices import hardware
from headrace.kernels.memory import host_buffer
from headrace.kernels.native import library
from headrace.kernels.native.backend import NativeSpec
from headrace.sizes import format_size
from tests.checkpoints import SMOL
from tests.real_configs import CONFIGS
from tests.support import run_python

GiB = 2**30


@pytest.fixture
def plan(tmp_path):
    def make(name, **options):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
        return headrace.plan(tmp_path, **{"device": "cuda", **options})

    return make


def test_a_context_longer_than_the_cache_is_lowered_unless_it_was_asked_for(plan):
    made = plan("llama-3.2-3b", memory_limit="16GB")
    assert made.weights_bytes == pytest.approx(2 * 3.21e9, rel=0.01)
    assert 60_000 < made.max_context == made.kv_cache_tokens < 131_072
    assert 0.99 * 16e9 < made.total_bytes <= 16e9
    assert "lowered from 131,072" in str(made)
    with pytest.raises(InsufficientMemory, match=r'max_context=\d+ \(a context[\s\S]*kv_dtype="int8"'):
        plan("llama-3.2-3b", memory_limit="16GB", max_context=131_072, offload="off")
    with pytest.raises(InvalidConfig, match="Lower it to 131,072"):
        plan("llama-3.2-3b", memory_limit="80GB", max_context=200_000)


async def test_the_engine_follows_the_plan_and_says_once_what_it_lowered(tiny, caplog):
    options = {"device": "cpu", "dtype": "float32"}
    options["memory_limit"] = headrace.plan(tiny, **options, kv_cache_tokens=4096).total_bytes
    async with AsyncEngine(tiny, **options) as engine:
        assert engine.plan == headrace.plan(tiny, **options)
        await engine.generate("The", max_tokens=2)
    assert ["lowered" in record.message for record in caplog.records if record.levelno >= logging.WARNING] == [True]


def test_swap_is_sized_from_free_memory_and_works_unpinned(plan, monkeypatch):
    monkeypatch.setattr(hardware, "free_host_memory", lambda: 3 * GiB)
    assert 0 < plan("mistral-7b-awq", memory_limit="12GB").swap_bytes <= 0.75 * GiB
    assert len(host_buffer(64, pinned=True)) == 64


def test_a_model_that_cannot_fit_is_told_what_would(plan):
    with pytest.raises(InsufficientMemory, match=r"87\.0 GiB of weights.*37\.3 GiB") as refusal:
        plan("mixtral-8x7b", memory_limit="40GB", offload="off")
    offers = [line.split(" (")[0] for line in str(refusal.value).splitlines() if "=" in line]
    assert len(offers) == 3
    for offer in offers:
        assert plan("mixtral-8x7b", memory_limit="40GB", **eval(f"dict({offer})")).max_context >= 256
    assert plan("mixtral-8x7b", memory_limit="24GB", tensor_parallel=4, quantization="int8").max_context == 32768


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral-8x7b", {"memory_limit": "40GB", "host_memory_limit": "128GB"}),
        ("qwen3.5-35b-a3b", {"memory_limit": "12GB", "host_memory_limit": "32GB", "quantization": "int4"}),
    ],
)
def test_weights_that_leave_no_room_stay_on_the_host(plan, name, options):
    made, roomy = plan(name, **options), plan(name, **options | {"memory_limit": "200GB"})
    assert made.weights_bytes + made.offloaded_bytes == roomy.weights_bytes
    assert roomy.offloaded_bytes == 0
    assert made.total_bytes <= made.memory_limit
    assert made.offloaded_bytes + made.swap_bytes <= 1e9 * int(options["host_memory_limit"][:-2])
    assert made.max_context >= 8192
    assert re.search(r"of embeddings and .* of experts stay in host memory.* tokens a second", str(made), re.S)


def test_a_packed_model_that_declares_no_dtype_plans_its_published_size(tmp_path):
    packed = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    config = CONFIGS["gpt-oss-20b"] | {"quantization_config": packed, "dtype": None, "torch_dtype": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    made = headrace.plan(tmp_path, device="cuda", memory_limit="24GB")
    assert made.weights_bytes == pytest.approx(12.8 * GiB, rel=0.1)


def test_tables_leave_the_device_first_and_dense_layers_last(plan):
    def moved(name, limit):
        note = " ".join(plan(name, memory_limit=limit, host_memory_limit="128GB").notes)
        return re.findall(r"of (embeddings|experts|dense layers)", note)

    assert moved("llama-3.1-8b", "16.4GB") == ["embeddings"]
    assert moved("llama-3.1-8b", "8GB") == ["embeddings", "dense layers"]
    assert moved("qwen3.5-35b-a3b", "12GB") == ["embeddings", "experts"]
    assert moved("qwen3.5-35b-a3b", "6GB") == ["embeddings", "experts", "dense layers"]


def test_when_the_host_is_too_small_as_well_the_error_gives_both_figures(plan):
    with pytest.raises(InsufficientMemory, match=r"memory_limit is 37\.3 GiB.*take 5\d\.\d GiB.*limit is 29\.8 GiB"):
        plan("mixtral-8x7b", memory_limit="40GB", host_memory_limit="32GB")


async def test_the_refusal_comes_before_any_weights_are_needed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama-3.1-70b"]))
    with pytest.raises(InsufficientMemory, match="would fit"):
        await AsyncEngine(tmp_path, device="cpu", memory_limit="8GiB").start()


async def test_too_few_devices_names_both_counts_and_the_variables(tiny, monkeypatch):
    monkeypatch.setattr(hardware, "device_count", lambda kind: 2)
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(InvalidConfig, match=r"needs 4 .* sees 2.*CUDA_VISIBLE_DEVICES=0,1, NVIDIA_VISIBLE_DEVICES"):
        await AsyncEngine(tiny, device="cuda", tensor_parallel=4).start()


@pytest.mark.parametrize(
    ("cause", "kind"), [(KeyError("W_pack"), ModelError), (torch.OutOfMemoryError("full"), InsufficientMemory)]
)
async def test_only_a_failed_allocation_is_insufficient_memory(tiny, plan, monkeypatch, cause, kind):
    def fail(*arguments):
        raise cause

    assert (
        plan("baichuan2-7b", device="xpu", memory_limit="16GB", quantization="int8", kv_dtype="int8").max_context
        == 4096
    )
    monkeypatch.setattr(NativeSpec, "load", fail)
    engine = AsyncEngine(tiny, device="cpu")
    with pytest.raises(kind) as failure:
        await engine.start()
    assert failure.value.__cause__ is cause and engine.state == "failed"


def test_scratch_follows_the_step_and_not_the_context(plan):
    options = {"memory_limit": "24GiB", "tensor_parallel": 2}
    short, long = (plan("codellama-13b", **options, max_context=context) for context in (2048, 16384))
    # Only the block tables grow: a number and an address for each block of each request.
    assert long.scratch_bytes - short.scratch_bytes == 12 * long.max_running * (16384 - 2048) // 16
    assert long.graph_bytes > 2**20
    assert long.kv_cache_tokens > 1464 * 16
    assert plan("codellama-13b", **options, kv_cache_tokens=5000).kv_cache_tokens == 5000


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": "9000",
            "sys/fs/cgroup/pod/memory.current": "5000",
            "sys/fs/cgroup/pod/memory.stat": "anon 4000\ninactive_file 1000",
            "sys/fs/cgroup/pod/box/cpu.max": "150000 100000",
        },
        {
            "proc/self/cgroup": "5:memory:/docker/unmounted\n3:cpu,cpuacct:/docker/unmounted",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "4000",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_are_respected(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert (hardware.free_host_memory(tmp_path), hardware.usable_cores(tmp_path)) == (5000, 1)


@pytest.mark.parametrize(("limit", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_the_default_plan_fits_under_a_ulimit(tiny, limit, used):
    script = f"""
        import resource, sys, psutil, torch, headrace
        most = psutil.Process().memory_info().{used} + 2**30
        resource.setrlimit(resource.{limit}, (most, most))
        with headrace.Engine(sys.argv[1], device="cpu", threads=1, max_running=4096) as engine:
            print(len(engine.generate("The", max_tokens=2, ignore_eos=True).token_ids), engine.plan.total_bytes < 2**30)
    """
    result = run_python(script, tiny)
    assert result.stdout == "2 True\n", result.stderr


def test_threads_follow_cpu_affinity(tiny):
    script = """
        import os, sys, headrace
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(headrace.plan(sys.argv[1]).threads)
    """
    assert run_python(script, tiny).stdout == "1\n"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_int8_cache_holds_nearly_twice_the_tokens(plan, device):
    plain, packed = (plan("llama-3.2-1b", device=device, memory_limit="6GiB", kv_dtype=kind) for kind in (None, "int8"))
    assert packed.kv_cache_tokens >= 1.8 * plain.kv_cache_tokens


@pytest.mark.parametrize(("name", "dtype"), [("llama-3.2-1b", "float16"), ("gemma-2-9b", "float32")])
def test_a_card_without_bfloat16_gets_a_sound_dtype(plan, monkeypatch, name, dtype):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)
    assert plan(name, memory_limit="80GB").dtype == dtype


def test_a_missing_compiler_means_the_reference_back_end_and_a_note(plan, monkeypatch):
    monkeypatch.setattr(library, "usable_variants", list)
    assert plan("llama-3.2-1b", memory_limit="8GB").backend == "triton"
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    for device in ("cpu", "cuda"):
        made = plan("llama-3.2-1b", device=device, memory_limit="8GB")
        assert made.backend == "reference" and "compiler" in made.notes[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_long_request_keeps_only_the_window_of_its_sliding_layers(plan, device):
    every_layer = 32768 * 62 * 2 * 16 * 128 * 2
    made = plan("gemma-3-27b", device=device, memory_limit="80GB", kv_cache_tokens=32768)
    assert made.max_context == 32768
    assert 10 / 62 < made.kv_cache_bytes / every_layer < 0.3


@pytest.mark.parametrize(("device", "places"), [("cpu", 2), ("cuda", 3)])
def test_a_plan_counts_and_shows_a_requests_state(plan, device, places):
    state = 4 * 30 * (32 * 128 * 128 + 3 * 8192)
    pages = 4096 * 10 * 2 * 2 * 256 * 2
    made = plan("qwen3.5-35b-a3b", device=device, memory_limit="80GB", kv_cache_tokens=4096)
    assert made.state_bytes == pytest.approx(places * state, rel=0.01)
    assert made.kv_cache_bytes == pytest.approx(places * state + pages, rel=0.01)
    assert made.weights_bytes == pytest.approx(2 * 34.66e9, rel=0.01)
    assert f"each running request takes {format_size(made.state_bytes)}" in str(made)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "name",
    [
        *("gemma-4-e2b", "gemma-4-26b-a4b", "gpt-oss-20b", "deepseek-v3.2", "glm-4.7-flash", "nemotron-3-nano"),
        *("deepseek-v4-flash", "glm-5", "kimi-linear", "minimax-m2"),
    ],
)
def test_planned_weights_are_what_transformers_shapes_come_to(plan, name, device):
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIGS[name]))
    made = plan(name, device=device, memory_limit="2TB")
    assert made.backend != "transformers"
    assert made.weights_bytes == pytest.approx(2 * outline.num_parameters(), rel=0.02)


@pytest.mark.hub
def test_a_plan_downloads_no_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    result = run_python("import sys, headrace; print(headrace.plan(sys.argv[1]).weights_bytes)", SMOL)
    assert int(result.stdout) == pytest.approx(2 * 134.5e6, rel=0.02)
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]
