"""What a GGUF file's keys and tensors mean, against transformers and against files that say the same another way."""

import json
import struct

import gguf
import numpy as np
import pytest
import tokenizers
import torch
import transformers

import headrace
from headrace import AsyncEngine, ModelError
from headrace.models.gguf import header
from headrace.models.gguf.metadata import Metadata
from headrace.models.gguf.vocabulary import other_end_tokens, tokenizer_of
from tests.models.gguf_files import CONVERTED, contents, rewrite

SCORES = json.loads((CONVERTED / "scores.json").read_text())
PROMPT = SCORES["prompt"]
SMALL = {"dtype": "float32", "kv_cache_tokens": 256, "threads": 1}
YARN = {"*.rope.scaling.type": "yarn", "*.rope.scaling.factor": 4.0, "*.rope.scaling.original_context_length": 16}


async def scores(path):
    async with AsyncEngine(path, **SMALL) as engine:
        return (await engine.generate(PROMPT, max_tokens=0, prompt_logprobs=True)).prompt_logprobs[1:]


def qwen2(**rope):
    """Returns the converted Qwen2 as a transformers model."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 10_000.0} | rope
    config = transformers.Qwen2Config(vocab_size=314, num_hidden_layers=2, rope_parameters=rope, **sizes)
    model, names = transformers.Qwen2ForCausalLM(config), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    for name, weight in model.named_parameters():
        weight.data = torch.tensor(contents("qwen2")[1][names.get_name(name, try_suffixes=(".weight", ".bias"))])
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("fields", "rope"),
    [
        ({"*.rope.scale_linear": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"*.rope.scaling.factor": 4.0, "*.rope.scale_linear": 2.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"*.rope.scaling.factor": 4.0, "*.rope.scaling.type": "none"}, {}),
        (YARN | {"*.rope.scaling.factor": None}, {}),
        (
            YARN | {"*.rope.scaling.yarn_attn_factor": 0.878},
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
        ),
    ],
)
async def test_rope_scaling_is_read_as_llama_cpp_reads_it(tmp_path, fields, rope):
    table = qwen2(**rope)(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    expected = table[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    assert await scores(rewrite("qwen2", tmp_path / "m.gguf", fields)) == pytest.approx(expected, abs=1e-3)


async def test_a_linear_factor_applies_on_top_of_stored_frequency_factors(tmp_path):
    halved = {"rope_freqs.weight": contents("llama3")[1]["rope_freqs.weight"] / 2}
    path = rewrite("llama3", tmp_path / "m.gguf", {"*.rope.scaling.factor": 2.0}, halved)
    assert await scores(path) == pytest.approx(SCORES["scores"]["llama3"], abs=1e-3)


async def test_a_sliding_window_pattern_says_which_layers_slide(tmp_path):
    unlimited = await scores(rewrite("gemma2", tmp_path / "wide.gguf", {"*.attention.sliding_window": 512}))
    assert unlimited != pytest.approx(SCORES["scores"]["gemma2"], abs=1e-3)
    for pattern in (1, [False, False]):
        path = rewrite("gemma2", tmp_path / "m.gguf", {"*.attention.sliding_window_pattern": pattern})
        assert await scores(path) == pytest.approx(unlimited, abs=1e-4)


@pytest.mark.parametrize(("name", "layer"), [("llama3", 0), ("qwen2", 0), ("qwen3_5", 1), ("gemma4", 1)])
async def test_fused_queries_keys_and_values_are_split(tmp_path, name, layer):
    tensors, changes = contents(name)[1], {}
    for kind in ("weight", "bias"):
        parts = [f"blk.{layer}.attn_{each}.{kind}" for each in "qkv"]
        if parts[0] in tensors:
            fused = np.concatenate([tensors[part] for part in parts])
            changes |= dict.fromkeys(parts) | {f"blk.{layer}.attn_qkv.{kind}": fused}
    path = rewrite(name, tmp_path / "m.gguf", tensors=changes)
    assert await scores(path) == pytest.approx(SCORES["scores"][name], abs=1e-3)


async def test_a_scale_multiplies_its_matrix_or_each_of_its_experts(tmp_path):
    tensors, changes = contents("mixtral")[1], {"blk.0.attn_q.input_scale": [9.0]}
    for stem, scale in {"output": [4.0], "blk.0.attn_q": [0.5], "blk.1.ffn_up_exps": [1.0, 2.0, 4.0, 8.0]}.items():
        weight = tensors[f"{stem}.weight"]
        changes |= {f"{stem}.scale": scale, f"{stem}.weight": (weight.T / np.float32(scale)).T.copy()}
    path = rewrite("mixtral", tmp_path / "m.gguf", tensors=changes)
    assert await scores(path) == pytest.approx(SCORES["scores"]["mixtral"], abs=1e-3)


async def test_nvfp4_blocks_are_multiplied_by_their_scale(tmp_path):
    kind, name = gguf.GGMLQuantizationType.NVFP4, "blk.0.attn_output"
    blocks = np.random.default_rng(0).integers(0x20, 0x40, (32, 36), dtype=np.uint8)
    floats = {f"{name}.weight": gguf.dequantize(blocks, kind) / 8}
    packed = {f"{name}.weight": (blocks, kind), f"{name}.scale": [1 / 8]}
    expected = await scores(rewrite("ministral3", tmp_path / "floats.gguf", tensors=floats))
    assert await scores(rewrite("ministral3", tmp_path / "m.gguf", tensors=packed)) == pytest.approx(expected, abs=1e-4)


async def test_an_embedding_model_pools_the_eos_token_that_it_adds(tmp_path):
    fields = {"*.pooling_type": int(gguf.PoolingType.LAST), "tokenizer.ggml.add_eos_token": True}
    async with AsyncEngine(CONVERTED / "qwen2.gguf", **SMALL) as plain:
        ids = [*await plain.tokenize("The dog"), contents("qwen2")[0]["tokenizer.ggml.eos_token_id"]]
    state = qwen2().model(torch.tensor([ids])).last_hidden_state[0, -1]
    async with AsyncEngine(rewrite("qwen2", tmp_path / "m.gguf", fields, {"output.weight": None}), **SMALL) as engine:
        assert await engine.embed("The dog") == pytest.approx((state / state.norm()).numpy(), abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"*.pooling_type": int(gguf.PoolingType.RANK)}, "pooling_type=4.*reranker"),
        ({"general.type": "adapter"}, "general.type=adapter"),
        ({"*.attention.causal": False}, "attention.causal"),
        ({"prism.hadamard.version": 1}, "prism.hadamard.version"),
        ({"*.rope.scaling_beta": 0.1}, "rope.scaling_beta"),
        ({"*.ssm.v_head_reordered": False}, "v_head_reordered"),
        ({"*.block_count": 1}, r"blk\.1\."),
        ({"*.block_count": 2 + 2**23}, "block_count.*4096"),
        ({"*.rope.scaling.type": "longrope"}, "rope.scaling.type=longrope"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, fields, message):
    with pytest.raises(ModelError, match=message):
        headrace.plan(rewrite("qwen2", tmp_path / "m.gguf", fields))


async def test_ollamas_names_for_the_rope_bases_are_used(tmp_path):
    fields = {"*.rope.freq_base": None, "*.rope.freq_base_swa": None, "*.rope.global.freq_base": 1e6}
    for local, is_same in ((1e4, True), (10.0, False)):
        found = await scores(rewrite("gemma3", tmp_path / "m.gguf", fields | {"*.rope.local.freq_base": local}))
        assert (found == pytest.approx(SCORES["scores"]["gemma3"], abs=1e-3)) == is_same


@pytest.mark.parametrize("name", ["qwen2", "gemma3"])
async def test_a_key_that_llama_cpp_ignores_for_the_architecture_changes_nothing(tmp_path, name):
    fields = {"*.use_parallel_residual": True, "*.attn_logit_softcapping": 0.5, "*.attention.shared_kv_layers": 1}
    fields |= {"*.image_token_index": 10, "*.max_position_embeddings": 4, "mergekit.layers": 3}
    found = await scores(rewrite(name, tmp_path / "m.gguf", fields))
    assert found == pytest.approx(SCORES["scores"][name], abs=1e-3)


def test_what_publishers_add_to_a_file_is_accepted(tmp_path):
    fields = {"mradermacher.quantize_version": "2", "quantize.imatrix.entries_count": 7, "split.count": 0}
    fields |= {"*.expert_count": 0, "*.expert_used_count": 0, "*.tensor_data_layout": "Meta AI original pth"}
    fields |= {"*.rope.scale_linear": 1.0, "tokenizer.ggml.padding_token_id": -1, "general.sampling.mirostat": 2}
    (note,) = headrace.plan(rewrite("llama3", tmp_path / "m.gguf", fields)).notes
    assert "general.sampling.mirostat" in note


def test_a_header_that_takes_several_reads_is_read_whole(tmp_path):
    texts = ["é" * (number % 50) for number in range(50_000)]
    path = rewrite("qwen2", tmp_path / "m.gguf", {"general.tags": texts})
    with path.open("rb") as file:
        fields, _ = header.read_header(
            header.CheckpointFile(path), path.stat().st_size, lambda _, size: file.read(size)
        )
    assert fields["general.tags"] == texts and path.stat().st_size > 2 * 2**20


def test_a_count_that_is_too_large_is_refused_before_anything_is_read_for_it(tmp_path):
    data, key, asked = bytearray((CONVERTED / "qwen2.gguf").read_bytes()), b"tokenizer.ggml.token_type", []
    struct.pack_into("<Q", data, data.index(key) + len(key) + 8, 314 + 2**30)

    def read(start, size):
        asked.append(size)
        return bytes(data[start : start + size])

    with pytest.raises(ModelError, match=r"token_type.*entries"):
        header.read_header(header.CheckpointFile(CONVERTED / "qwen2.gguf"), 2**40, read)
    assert sum(asked) <= 2**20


async def test_a_text_ends_at_endoftext_though_the_files_eos_is_another_token():
    async with AsyncEngine(CONVERTED / "qwen2.gguf", **SMALL) as engine:
        assert (await engine.generate("The", logit_bias={0: 100}, max_tokens=3)).stop_reason == 0


def vocabulary(*extra, **fields):
    """Returns a byte-level vocabulary, in which the extra tokens are of the ordinary type."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "12", *extra]
    fields = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": ["1 2"]} | fields
    return Metadata("m", {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value}, "m.gguf")


@pytest.mark.parametrize(
    ("spellings", "ends"),
    [(["<|end|>", "</s>", "<|eot_id|>"], [257, 259]), (["<|end|>", "<|call|>", "<|return|>"], [258, 259])],
)
def test_end_tokens_are_known_by_their_spelling(spellings, ends):
    metadata = vocabulary(*spellings)
    assert other_end_tokens(metadata) == ends and tokenizer_of(metadata).encode(spellings[2]).ids == [259]


@pytest.mark.parametrize(
    ("names", "pieces"),
    [
        ("gpt-2", "getIt|'|S| 12345|+.|\n|x"),
        ("smollm", "getIt|'|S| |1|2|3|4|5|+.|\n|x"),
        ("default", "getIt|'|S| |123|45|+.|\n|x"),
        ("llama-bpe smaug-bpe dbrx falcon3", "getIt|'S| |123|45|+.\n|x"),
        ("qwen2 qwen35", "getIt|'S| |1|2|3|4|5|+.\n|x"),
        ("tekken pixtral", "get|It|'S| |1|2|3|4|5|+.\n|x"),
        ("gpt-4o", "get|It'S| |123|45|+.\n|x"),
        ("deepseek-coder", "getIt|'|S| |1|2|3|4|5|+|.|\n|x"),
    ],
)
def test_text_is_split_as_the_named_pre_tokenizer_splits_it(names, pieces):
    text = pieces.replace("|", "")
    for name in names.split():
        found = tokenizer_of(vocabulary(pre=name)).pre_tokenizer.pre_tokenize_str(text)
        assert "|".join(text[start:end] for _, (start, end) in found) == pieces


def test_a_file_that_names_no_pre_tokenizer_is_refused_unless_it_may_be_gpt2s(caplog):
    tokenizer_of(vocabulary(pre=None))
    assert "tokenizer.ggml.pre" in caplog.text
    with pytest.raises(ModelError, match=r"lacks tokenizer\.ggml\.pre.*tokenizer="):
        tokenizer_of(vocabulary(".Ċ", pre=None))


@pytest.mark.parametrize(
    ("scheme", "expected"), [(None, "<s> ▁a </s> ▁a"), ("first", "<s> ▁a </s> a"), ("never", "<s> a </s> a")]
)
def test_a_sentencepiece_vocabulary_has_default_ids_and_adds_spaces_as_it_says(scheme, expected):
    fields = {"tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a"], "token_type": [2, 3, 3, 1, 1, 1]}
    metadata = vocabulary(model="llama", pre="default", merges=None, **fields, **{"metaspace.prepend_scheme": scheme})
    assert tokenizer_of(metadata).encode("a</s>a").tokens == expected.split()
