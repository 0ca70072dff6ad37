"""GGUF files, against the library that writes them and against transformers."""

import json
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file

import headrace
from headrace import AsyncEngine, InvalidConfig, ModelError
from headrace.models.checkpoints.ggml_blocks import KEPT
from headrace.models.gguf.metadata import Metadata
from headrace.models.gguf.vocabulary import tokenizer_of
from headrace.sdk.batch.formats import JOB_FORMATS
from tests.checkpoints import BACKENDS, TEXT, error_against, save_random
from tests.models.gguf_files import CONVERTED, contents, rewrite
from tests.models.gguf_writing import Kind, quantized, save_gguf
from tests.models.test_hybrids import PROMPT, scored
from tests.support import bits

EXPECTED = json.loads((CONVERTED / "scores.json").read_text())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1}
    return save_random("llama", tmp_path_factory.mktemp("wide"), **sizes)


@pytest.mark.parametrize("kind", KEPT)
def test_a_types_codes_and_scales_stand_for_what_the_library_reads(kind):
    data = quantized(np.random.default_rng(0).normal(size=(9, 1024)).astype(np.float32), kind)
    encoding, split = KEPT[kind]
    rows = split(torch.from_numpy(data).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[Kind[kind]][1])))
    assert int(rows.values.max()) < 2**encoding.bits
    torch.testing.assert_close(encoding.decode(rows).numpy(), gguf.dequantize(data, Kind[kind]), atol=1e-7, rtol=1e-6)


def test_every_type_that_the_library_reads_stays_packed():
    assert {kind.name for kind in gguf.quants._type_traits} - {"BF16"} <= KEPT.keys()


@pytest.mark.parametrize("kind", ["F16", "BF16", *KEPT])
async def test_a_type_keeps_its_values_and_nearly_its_size(wide, tmp_path, kind):
    file, floats = save_gguf(wide, tmp_path, lambda name: kind)
    assert error_against(floats, await scored(file, PROMPT[:20], dtype="float32")) < 1e-3
    weights = sum(tensor.numel() for tensor in load_file(floats / "model.safetensors").values())
    is_on_a_grid = kind.startswith(("IQ1", "IQ2", "IQ3", "TQ"))
    for device in ("cpu", "cuda"):
        made = headrace.plan(file, device=device, memory_limit="8GB")
        assert made.weights_bytes < (weights * 5 / 8 if is_on_a_grid else 1.1 * file.stat().st_size)
        assert made.quantization == "gguf" and not made.notes


@pytest.mark.parametrize("options", [*BACKENDS.values(), {"tensor_parallel": 2}], ids=[*BACKENDS, "sharded"])
async def test_layers_of_different_types_stay_packed(wide, tmp_path, options):
    file, floats = save_gguf(wide, tmp_path, lambda name: "Q6_K" if "v_proj" in name or "embed" in name else "Q4_K")
    assert error_against(floats, await scored(file, PROMPT[:20], dtype="float32", **options)) < 1e-3
    assert headrace.plan(file, dtype="float32", **options).weights_bytes < 1.3 * file.stat().st_size


@pytest.mark.parametrize("options", [*BACKENDS.values(), {"tensor_parallel": 2}], ids=[*BACKENDS, "sharded"])
async def test_a_gate_and_an_up_projection_of_different_types_stay_packed(wide, tmp_path, options):
    file, floats = save_gguf(wide, tmp_path, lambda name: "Q5_0" if "up_proj" in name else "Q4_0")
    assert error_against(floats, await scored(file, PROMPT[:20], dtype="float32", **options)) < 1e-3
    assert headrace.plan(file, dtype="float32", **options).weights_bytes < 1.3 * file.stat().st_size


def test_experts_whose_gate_and_up_differ_in_type_are_widened_and_the_plan_says_so(tmp_path):
    gates = contents("mixtral")[1]["blk.0.ffn_gate_exps.weight"]
    changed = {"blk.0.ffn_gate_exps.weight": (gguf.quantize(gates, Kind.Q4_0), Kind.Q4_0)}
    assert (
        "Q4_0 tensors are widened" in headrace.plan(rewrite("mixtral", tmp_path / "m.gguf", tensors=changed)).notes[0]
    )


async def test_it_may_be_split_and_named_by_any_part_or_its_folder(wide, tmp_path):
    (tmp_path / "split").mkdir()
    whole = save_gguf(wide, tmp_path, lambda name: "Q4_0")[0]
    first = save_gguf(wide, tmp_path / "split", lambda name: "Q4_0", split_max_tensors=5)[0]
    last = first.with_name("model-00003-of-00003.gguf")
    results = [await scored(name) for name in (whole, first, last, first.parent)]
    assert bits(results) == bits([await scored(tmp_path, gguf_file=f"split/{first.name}")] * 4)
    with pytest.raises(ModelError, match=r"split\.count=3"):
        headrace.plan(shutil.copy(first, tmp_path / "renamed.gguf"))
    last.unlink()
    with pytest.raises(ModelError, match=f"{last.name} is missing"):
        headrace.plan(first)


async def test_it_has_its_own_tokenizer_and_template(wide, tmp_path):
    chat = [{"role": "user", "content": f"{TEXT} <|im_end|> <think> 12 é"}]
    async with AsyncEngine(save_gguf(wide, tmp_path, lambda name: "F16")[0]) as ours, AsyncEngine(wide) as usual:
        assert await ours.tokenize(chat) == await usual.tokenize(chat)
        assert (await ours.generate(chat, logit_bias={2: 100})).stop_reason == 2


def test_a_sentencepiece_vocabulary_gives_sentencepieces_ids(tmp_path):
    settings = {"model_type": "bpe", "vocab_size": 330, "byte_fallback": True, "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT] * 9), model_prefix=tmp_path / "m", minloglevel=2, **settings
    )
    theirs, ids = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "m.model")), range(330)
    kinds = [2 if theirs.is_unknown(i) else 3 if theirs.is_control(i) else 6 if theirs.is_byte(i) else 1 for i in ids]
    fields = {"model": "llama", "tokens": [theirs.id_to_piece(i) for i in ids], "token_type": kinds, "bos_token_id": 1}
    fields["scores"] = [theirs.get_score(i) for i in ids]
    ours = tokenizer_of(Metadata("m", {f"tokenizer.ggml.{name}": value for name, value in fields.items()}, "m.gguf"))
    text = "The other  river dog, ünder the north"
    assert ours.encode(text).ids == [1, *theirs.encode(text)] and ours.decode(theirs.encode(text)) == text


@pytest.mark.parametrize("name", EXPECTED["scores"])
async def test_what_llama_cpps_converter_wrote_matches_transformers_on_its_source(name):
    result = await scored(CONVERTED / f"{name}.gguf", EXPECTED["prompt"], dtype="float32")
    assert result.prompt_logprobs[1:] == pytest.approx(EXPECTED["scores"][name], abs=1e-3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated or damaged"),
        (lambda data: data[:40], "truncated or damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (lambda data: data.replace(b"qwen2", b"rwkv7"), "rwkv7"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xy"), "ffn_xy"),
    ],
)
def test_a_file_that_cannot_run_is_refused_with_the_cause(tmp_path, damage, message):
    (tmp_path / "model.gguf").write_bytes(damage((CONVERTED / "qwen2.gguf").read_bytes()))
    with pytest.raises(ModelError, match=message):
        headrace.plan(tmp_path / "model.gguf")


def test_a_folder_of_several_files_asks_which():
    with pytest.raises(ModelError, match=r"gguf_file=.*gemma2\.gguf"):
        headrace.plan(CONVERTED)


def test_a_folder_means_its_gguf_file_unless_it_has_other_weights(tiny, tmp_path):
    for name in ("model.gguf", "mmproj-F16.gguf", "imatrix_unsloth.gguf"):
        shutil.copy(CONVERTED / "qwen2.gguf", tmp_path / name)
    shutil.copy(tiny / "config.json", tmp_path)
    assert headrace.plan(tmp_path).quantization == "gguf"
    shutil.copy(tiny / "model.safetensors", tmp_path)
    assert headrace.plan(tmp_path).quantization is None


@pytest.mark.parametrize("name", EXPECTED["scores"])
async def test_the_stamp_of_a_stored_batch_job_still_matches(name, tmp_path, monkeypatch):
    """Release a97a87d wrote these fingerprints. They can't be made again, so never change them."""
    monkeypatch.setattr("headrace.sdk.batch.identity.CURRENT_FORMAT", JOB_FORMATS[3])
    (tmp_path / "in.txt").write_text("The\n")
    async with AsyncEngine(CONVERTED / f"{name}.gguf", device="cpu", kv_cache_tokens=256) as engine:
        await engine.run_batch(tmp_path / "in.txt", tmp_path / "out.jsonl", max_tokens=1)
    stored = json.loads((CONVERTED / "fingerprints.json").read_text())[name]
    del stored["settings"]  # a GGUF file's config is derived, so no job compares it
    assert json.loads((tmp_path / "out.jsonl.job").read_text())["fingerprints"] == stored


async def test_a_hybrids_job_goes_on_alike_on_a_cpu_with_other_kernels_and_logarithms(tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("The\nA dog\nA cat\n")
    job, options = (tmp_path / "in.txt", tmp_path / "out.jsonl"), {"max_tokens": 9, "logprobs": True, "seed": 1}

    def written():
        return {row["index"]: row["logprobs"] for row in map(json.loads, job[1].read_text().splitlines())}

    async with AsyncEngine(CONVERTED / "qwen3_5.gguf", device="cpu") as engine:
        await engine.run_batch(*job, **options)
    unbroken = written()
    job[1].write_text(job[1].read_text().splitlines(keepends=True)[0])
    monkeypatch.setattr(torch.Tensor, "log", lambda x: torch.log(x).nextafter(torch.tensor(9.0)))
    async with AsyncEngine(CONVERTED / "qwen3_5.gguf", device="cpu", cpu_variant="portable") as engine:
        assert (await engine.run_batch(*job, **options)).resumed == 1
    assert written() == unbroken and all(unbroken.values())


async def test_a_batch_job_resumes_only_on_its_own_file(tmp_path):
    (tmp_path / "in.txt").write_text("The\nA dog\n")
    job = (tmp_path / "in.txt", tmp_path / "out.jsonl")
    for resumed in (0, 2):
        async with AsyncEngine(CONVERTED, gguf_file="qwen3_5.gguf", device="cpu") as engine:
            assert (await engine.run_batch(*job, max_tokens=2)).resumed == resumed
    async with AsyncEngine(CONVERTED, gguf_file="llama3.gguf", device="cpu") as engine:
        with pytest.raises(InvalidConfig, match="weights"):
            await engine.run_batch(*job, max_tokens=2)
