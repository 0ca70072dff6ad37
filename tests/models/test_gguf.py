"""GGUF files, against the library that writes them and against transformers."""

import json
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
from safetensors.torch import load_file

import headrace
from headrace import AsyncEngine, InvalidConfig, ModelError
from headrace.models.checkpoints.ggml import KEPT
from headrace.models.gguf.metadata import Metadata
from headrace.models.gguf.vocabulary import tokenizer_of
from tests.checkpoints import BACKENDS, CHATML, TEXT, error_against, save_random, variant
from tests.models.gguf_files import CONVERTED
from tests.models.test_hybrids import PROMPT, scored
from tests.support import bits

EXPECTED = json.loads((CONVERTED / "scores.json").read_text())
Kind = gguf.GGMLQuantizationType
HALVES = {"Q2_K": [80, 82], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}  # where a block has its float16 scales


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1}
    return save_random("llama", tmp_path_factory.mktemp("wide"), **sizes)


def encode(weight, kind):
    if kind not in HALVES:
        return gguf.quantize(weight, Kind[kind])
    # The library can't write these, but it reads any bytes.
    rng = np.random.default_rng(weight.size)
    blocks = rng.integers(256, size=(weight.size // 256, gguf.GGML_QUANT_SIZES[Kind[kind]][1]), dtype=np.uint8)
    for at, size in zip(HALVES[kind], (1e-3 if kind == "Q2_K" else 4e-5, 5e-4)):
        blocks[:, at : at + 2] = (size * (1 + rng.random((len(blocks), 1)))).astype(np.float16).view(np.uint8)
    return blocks.reshape(len(weight), -1)


def save_gguf(model, folder, kind_of, **options):
    """Returns the file, and a checkpoint of the floats that it stands for."""
    config, vocabulary = (json.loads((model / name).read_text()) for name in ("config.json", "tokenizer.json"))
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", **options)
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    fast = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    added = {token["id"]: 3 if token["special"] else 4 for token in vocabulary["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([fast.id_to_token(token) for token in range(fast.get_vocab_size())])
    writer.add_token_types([added.get(token, 1) for token in range(fast.get_vocab_size())])
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["model"]["merges"]])
    writer.add_eos_token_id(2)
    writer.add_chat_template(CHATML)
    names, floats = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1), {}
    for name, tensor in load_file(model / "model.safetensors").items():
        kind = "F32" if tensor.ndim == 1 else kind_of(name)
        data = encode(tensor.numpy(), kind)
        floats[name] = torch.from_numpy(gguf.dequantize(data, Kind[kind]).copy())
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.reshape(-1, 2, 32, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=Kind[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("*.gguf")), variant(model, folder / "floats", lambda weights: weights.update(floats))


@pytest.mark.parametrize("kind", ["F16", "BF16", *KEPT])
async def test_a_type_keeps_its_values_and_nearly_its_size(wide, tmp_path, kind):
    file, floats = save_gguf(wide, tmp_path, lambda name: kind)
    assert error_against(floats, await scored(file, PROMPT[:20], dtype="float32")) < 1e-3
    for device in ("cpu", "cuda"):
        made = headrace.plan(file, device=device, memory_limit="8GB")
        assert made.weights_bytes < 1.3 * file.stat().st_size and made.quantization == "gguf" and not made.notes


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


async def test_another_type_is_widened_and_the_plan_says_so(wide, tmp_path):
    file, floats = save_gguf(wide, tmp_path, lambda name: "Q2_K" if "mlp" in name else "Q8_0")
    assert error_against(floats, await scored(file, PROMPT[:20], dtype="float32")) < 1e-3
    assert "Q2_K tensors are widened" in headrace.plan(file).notes[0]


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
async def test_the_stamp_of_a_stored_batch_job_still_matches(name, tmp_path):
    """Release a97a87d wrote these fingerprints. They can't be made again, so never change them."""
    (tmp_path / "in.txt").write_text("The\n")
    async with AsyncEngine(CONVERTED / f"{name}.gguf", device="cpu", kv_cache_tokens=256) as engine:
        await engine.run_batch(tmp_path / "in.txt", tmp_path / "out.jsonl", max_tokens=1)
    stored = json.loads((CONVERTED / "fingerprints.json").read_text())[name]
    del stored["settings"]  # a GGUF file's config is derived, so no job compares it
    assert json.loads((tmp_path / "out.jsonl.job").read_text())["fingerprints"] == stored


async def test_a_batch_job_resumes_only_on_its_own_file(tmp_path):
    (tmp_path / "in.txt").write_text("The\nA dog\n")
    job = (tmp_path / "in.txt", tmp_path / "out.jsonl")
    for resumed in (0, 2):
        async with AsyncEngine(CONVERTED, gguf_file="qwen3_5.gguf", device="cpu") as engine:
            assert (await engine.run_batch(*job, max_tokens=2)).resumed == resumed
    async with AsyncEngine(CONVERTED, gguf_file="llama3.gguf", device="cpu") as engine:
        with pytest.raises(InvalidConfig, match="weights"):
            await engine.run_batch(*job, max_tokens=2)
