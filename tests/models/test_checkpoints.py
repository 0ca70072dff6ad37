import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from headrace import AsyncEngine, ModelError
from tests import checkpoints
from tests.checkpoints import SMOL, error_against, variant
from tests.support import run_python


async def scored(model, **options):
    async with AsyncEngine(model, **options) as engine:
        return await engine.generate(list(range(5, 30)), max_tokens=0, prompt_logprobs=True)


@pytest.fixture
def sharded(tiny, tmp_path):
    folder = variant(tiny, tmp_path / "sharded")
    (folder / "model.safetensors").unlink()
    checkpoints.oracle(tiny).save_pretrained(folder, max_shard_size="150KB")
    return folder


async def test_only_the_files_that_the_index_names_are_opened(tiny, sharded):
    (sharded / "consolidated.safetensors").write_bytes(b"it would be an error to read this")
    assert error_against(tiny, await scored(sharded)) < 1e-3


async def test_only_the_files_that_the_index_names_are_downloaded(tiny, sharded, monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError

    (sharded / "consolidated.safetensors").write_bytes(b"large")
    fetched = {}

    def download(repository, name, revision, local_files_only, **options):
        if not (sharded / name).exists() or (local_files_only and name not in fetched):
            raise LocalEntryNotFoundError(name)
        fetched.setdefault(name, revision)
        return sharded / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert error_against(tiny, await scored("owner/model", revision="v2")) < 1e-3
    assert "consolidated.safetensors" not in fetched
    assert fetched.pop("config.json") == "v2" and set(fetched.values()) == {sharded.name}  # one pinned commit


@pytest.mark.parametrize("zipped", [True, False])
async def test_a_bin_checkpoint_loads(tiny, tmp_path, zipped):
    folder = variant(tiny, tmp_path)
    weights = load_file(tiny / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].T.contiguous().T  # not row after row in the file
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert error_against(tiny, await scored(folder)) < 1e-3


async def test_a_bin_checkpoint_runs_no_code(tiny, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = variant(tiny, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"pytorch_model\.bin.*code"):
        await scored(folder)
    assert not (tmp_path / "ran").exists()


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
DAMAGE = {
    r"model\.safetensors is missing": lambda folder: (folder / "model.safetensors").unlink(),
    r"model\.safetensors is truncated.*download it again": rewrite("model.safetensors", lambda data: data[:-9]),
    r"model\.safetensors is truncated, or": rewrite("model.safetensors", lambda data: b""),
    r"model\.safetensors has a damaged header": rewrite("model.safetensors", lambda data: data[:9] + b"]" + data[10:]),
    r"model\.safetensors is a Git LFS pointer.*git lfs pull": rewrite("model.safetensors", lambda data: POINTER),
    r"tokenizer\.json is a Git LFS pointer": rewrite("tokenizer.json", lambda data: POINTER),
    r"Could not read the tokenizer": rewrite("tokenizer.json", lambda data: data[:99]),
    r"no tokenizer\.json.*tokenizer=": lambda folder: (folder / "tokenizer.json").unlink(),
    r"config\.json is not valid JSON": rewrite("config.json", lambda data: data[:-9]),
    r"has shape \[160, 64\].*implies \[128, 64\]": rewrite("config.json", lambda data: data.replace(b"160", b"128")),
    r"lack model\.layers\.2": rewrite("config.json", lambda data: data.replace(b'layers": 2', b'layers": 3')),
    r"model\.gguf is no GGUF file": lambda folder: (folder / "config.json").rename(folder / "model.gguf"),
    r"generation_config\.json.*top_p": rewrite("generation_config.json", lambda data: b'{"top_p": 7}'),
}


@pytest.mark.parametrize("message", DAMAGE)
async def test_a_damaged_checkpoint_names_the_file_and_the_cure(tiny, tmp_path, message):
    DAMAGE[message](variant(tiny, tmp_path))
    with pytest.raises(ModelError, match=message):
        await scored(tmp_path)


async def test_a_tensor_that_the_model_would_ignore_is_refused(tiny, tmp_path):
    extra = {"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}
    with pytest.raises(ModelError, match=r"q_proj\.bias"):
        await scored(variant(tiny, tmp_path, lambda weights: weights.update(extra)))


@pytest.mark.parametrize("place", ["../outside.safetensors", "{outside}"])
async def test_an_index_cannot_point_outside_its_folder(tiny, sharded, place):
    outside = shutil.copy(tiny / "model.safetensors", sharded.parent / "outside.safetensors")
    (sharded / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": place.format(outside=outside)}})
    )
    with pytest.raises(ModelError, match="outside its folder"):
        await scored(sharded)


async def test_json_files_read_as_editors_save_them(tiny, tmp_path):
    folder = variant(tiny, tmp_path)
    for name, encoding in (
        ("config.json", "utf-16"),
        ("tokenizer.json", "utf-8-sig"),
        ("tokenizer_config.json", "utf-8-sig"),
    ):
        (folder / name).write_text((tiny / name).read_text(), encoding=encoding, newline="\r\n")
    assert error_against(tiny, await scored(folder)) < 1e-3


async def test_defaults_and_a_list_of_end_tokens_come_from_the_generation_config(tiny, tmp_path):
    (variant(tiny, tmp_path) / "generation_config.json").write_text(
        '{"eos_token_id": [2, 9], "temperature": 0.6, "top_k": 20}'
    )
    async with AsyncEngine(tmp_path) as engine:
        result = await engine.generate("The", top_k=5, logit_bias={9: 100})
    assert (result.token_ids, result.text, result.finish_reason, result.stop_reason) == ([9], "", "stop", 9)
    assert (result.params.temperature, result.params.top_k, result.params.top_p) == (0.6, 5, 1)


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ("GatedRepoError", "gated.*HF_TOKEN"),
        ("RepositoryNotFoundError", "spelling"),
        ("RevisionNotFoundError", "no revision"),
    ],
)
async def test_a_refusal_from_the_hub_says_what_to_do(monkeypatch, refusal, message):
    from huggingface_hub import errors

    def download(*arguments, **options):
        raise getattr(errors, refusal).__new__(getattr(errors, refusal))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(ModelError, match=message):
        await scored("owner/model")


@pytest.mark.hub
async def test_offline_mode_uses_the_cache_and_imports_no_transformers(smol, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = """
        import sys, headrace
        with headrace.Engine(sys.argv[1]) as engine:
            print(engine.generate([{"role": "user", "content": "What is the capital of France?"}], temperature=0).text)
        print("transformers" in sys.modules)
    """
    result = run_python(script, SMOL)
    assert (result.stdout, result.stderr) == ("The capital of France is Paris.\nFalse\n", "")
