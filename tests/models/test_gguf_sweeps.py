"""Every key and tensor of a GGUF file is used, known to be harmless, or refused by name.

The sweeps take a seeded sample. With GGUF_SWEEP=all, they take everything.
"""

import dataclasses
import os
import random
import re

import gguf
import numpy as np
import pytest
import torch

from headrace import ModelError
from headrace.kernels import ops
from headrace.models.builder import Shard
from headrace.models.gguf.vocabulary import tokenizer_of
from headrace.models.source import ModelSource
from tests.models.gguf_files import CONVERTED, NAMES, contents, rewrite, with_key


def sample(items, count, seed):
    items = sorted(items)
    is_whole = os.environ.get("GGUF_SWEEP") == "all" or len(items) <= count
    return items if is_whole else random.Random(seed).sample(items, count)


def reading(path, tokenizes=False):
    """Returns all that the engine takes from a file but its weights' values."""
    source = ModelSource(str(path))
    steps = []
    for op in source.record(torch.float32, None, 64, Shard()).ops:
        values = [getattr(op, field.name) for field in dataclasses.fields(op)]
        steps.append([type(op), *(each for each in values if isinstance(each, int | float | str))])
        steps += [each.read().tolist() for each in values if isinstance(op, ops.RopeTable) and hasattr(each, "read")]
        steps += [each.window for each in values if hasattr(each, "window")]
        steps += [each.width for each in values if isinstance(each, ops.Buffer)]
    settings = [source.files.json(f"{name}_config.json") for name in ("generation", "tokenizer")]
    tokenizer = tokenizer_of(source.files.header.metadata).to_str() if tokenizes else None
    return steps, settings, tokenizer, source.pooling, source.warnings, source.config.get("max_position_embeddings")


def outcome(path, tokenizes=False):
    """Returns the reading, or the message of the refusal. Any other exception fails the test."""
    try:
        return reading(path, tokenizes)
    except ModelError as error:
        return str(error)


def defined_keys():
    groups = [each for each in vars(gguf.Keys).values() if isinstance(each, type)]
    keys = {key for group in groups for name, key in vars(group).items() if name.isupper() and isinstance(key, str)}
    # Later versions of llama.cpp know these too.
    keys |= {"{arch}.hidden_activation", "{arch}.rope.scale_linear", "prism.hadamard.version", "{arch}.num_loops"}
    keys |= {f"tokenizer.ggml.normalizer.{name}" for name in ("lowercase", "strip_accents")}
    return {key.format(arch="*", id=0, name="x", dense="dense_2") for key in keys} - {"general.architecture"}


# What llama.cpp reads for every architecture, and for some, apart from the keys that those files always have.
READ_FOR_ALL = re.compile(
    r"""(general|split|prism)\..*
    | \*\.(attention\.(causal|head_count(_kv)?|(key|value)_length|layer_norm_rms_epsilon)|block_count|context_length)
    | \*\.(embedding_length(_out)?|expert_(group_)?(used_)?count|feed_forward_length|nextn_predict_layers|pooling_type)
    | \*\.rope\.(dimension_count|freq_base|scale_linear|scaling\..*)
    | tokenizer\.(?!rwkv|ggml\.(precompiled_charsmap|remove_extra_whitespaces)).*  # the exceptions are for other models
    """,
    re.VERBOSE,
)
READ_FOR_SOME = {
    "*.attention.sliding_window_pattern": ("gemma2", "gemma3", "gpt_oss"),
    "*.final_logit_softcapping": ("gemma2", "gemma3", "gemma4", "gemma4_moe"),
    "*.rope.freq_base_swa": ("gemma2", "gpt_oss"),
    "*.attention.temperature_scale": ("ministral3",),
}
# The keys that may leave the reading as it was. For text, llama.cpp's results don't depend on them either.
NO_EFFECT = re.compile(
    r"""general\.(?!sampling|type|alignment).* | imatrix\..* | split\.no
    | general\.sampling\.(mirostat_(tau|eta)|xtc_threshold)
    | \*\.(vocab_size|full_attention_interval|attention\.recurrent_layers|attention\.layer_norm_epsilon)
    | \*\.(n_deepstack_layers|rope\.dimension_sections|rope\.scaling\.(finetuned|yarn_attn_factor))
    | tokenizer\.(chat_template\.x|chat_templates|huggingface\.json)
    | tokenizer\.ggml\.(token_type_count|add_sep_token|add_space_prefix)
    | tokenizer\.ggml\.((seperator|mask|prefix|suffix|middle|fim_(pre|suf|mid))_token_id)
    """,
    re.VERBOSE,
)
# A wrong value of one of these shows as a tensor that is missing, left over or of the wrong shape.
SIZES = re.compile(r"\*\..*(length|count|_size|count_kv|layers|kernel|rank|_input|_swa|pattern)$|general\.alignment")


def is_moot(key, fields):
    """Returns whether the key is about something that this model lacks, or gives way to another key."""
    if re.fullmatch(r"\*\.rope\.scaling\.(yarn_.*|original_context_length)", key):
        return fields.get("*.rope.scaling.type") != "yarn"
    return {
        "*.feed_forward_length": "*.expert_feed_forward_length" in fields,
        "*.expert_feed_forward_length": "*.expert_count" not in fields,
        "*.rope.scale_linear": "*.rope.scaling.factor" in fields,
    }.get(key)


def another_value(old, key=""):
    if key.endswith("beta_fast"):
        return 0.25  # these models' contexts are so short that any usual value has the same effect
    if isinstance(old, list):
        return [another_value(each) for each in old] if len(old) < 9 else old[::-1]
    if isinstance(old, bool):
        return not old
    return 3 if old is None else old + "x" if isinstance(old, str) else old + 1 if old < 3 else old * 2


@pytest.mark.parametrize("name", NAMES)
def test_a_key_that_llama_cpp_reads_is_used_or_refused_by_name_and_any_other_is_harmless(name, tmp_path):
    fields, ignored = contents(name)[0], []
    usual = {tokenizes: reading(CONVERTED / f"{name}.gguf", tokenizes) for tokenizes in (False, True)}
    own = {key for key in fields if key.startswith("*.")}
    for key in [*own, *sample(defined_keys() - own - {"tokenizer.ggml.tokens"}, 25, name)]:
        tokenizes = key.startswith("tokenizer.")
        found = outcome(with_key(name, tmp_path / "m.gguf", key, another_value(fields.get(key), key)), tokenizes)
        if not (key in own or READ_FOR_ALL.fullmatch(key) or name in READ_FOR_SOME.get(key, ())):
            # Other readers give Mistral a sliding window, so that key is known to matter.
            is_handled = found == usual[tokenizes] or key == "*.attention.sliding_window"
        elif isinstance(found, str):
            is_handled = key.removeprefix("*") in found or SIZES.fullmatch(key)
        else:
            is_handled = found != usual[tokenizes] or NO_EFFECT.fullmatch(key) or is_moot(key, fields)
        ignored += [] if is_handled else [key]
    assert not ignored


# What llama.cpp takes for a key that is missing. It refuses a file that lacks any other key that matters.
DEFAULTS = {
    "*.rope.freq_base": 10_000.0,
    "*.rope.freq_base_swa": 10_000.0,
    "*.rope.scaling.type": "linear",
    "*.rope.scaling.factor": 1.0,
    "*.rope.scaling.original_context_length": 512,
    "*.rope.scaling.yarn_log_multiplier": 0.0,
    "*.attention.temperature_scale": 0.0,
    "*.attn_logit_softcapping": 50.0,
    "*.rope.dimension_count": 16,
}
OWN_DEFAULTS = {
    "gemma2": {"*.attention.sliding_window": 4096, "*.final_logit_softcapping": 30.0},
    "gemma3": {"*.attention.sliding_window": 0},
    "gemma4": {"*.final_logit_softcapping": 0.0},  # the converter leaves it out for a model that has no cap
}


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_key_has_llama_cpps_default_or_is_refused(name, tmp_path):
    usual, defaults, wrong = reading(CONVERTED / f"{name}.gguf"), DEFAULTS | OWN_DEFAULTS.get(name, {}), []
    for key in [key for key in contents(name)[0] if key.startswith("*.")]:
        found = outcome(with_key(name, tmp_path / "m.gguf", key, None))
        stated = outcome(with_key(name, tmp_path / "m.gguf", key, defaults[key])) if key in defaults else None
        if stated is None or isinstance(stated, str):
            is_right = isinstance(found, str) or found == usual
        else:
            is_right = found == stated or (key == "*.rope.scaling.factor" and same_rope(found, stated))
        wrong += [] if is_right else [key]
    assert not wrong


def same_rope(one, other):
    """YaRN with a factor of 1 is plain RoPE, but for rounding."""
    tables = [[step for step in each[0] if isinstance(step, list) and type(step[0]) is float] for each in (one, other)]
    return np.allclose(*tables, rtol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_that_is_added_or_missing_is_refused(name, tmp_path):
    fields, tensors = contents(name)
    known = {contents(each)[0]["general.architecture"] for each in NAMES} | {"qwen3"}
    kinds = {kind for arch, text in gguf.MODEL_ARCH_NAMES.items() if text in known for kind in gguf.MODEL_TENSORS[arch]}
    stems = {gguf.TENSOR_NAMES[kind].format(bid=0, xid=0) for kind in kinds}
    added = {f"{stem}.{kind}" for stem in stems for kind in ("weight", "bias")} - tensors.keys()
    changes = [(each, np.ones(32)) for each in sample(added, 5, name)]
    changes += [(each, np.ones(32)) for each in ("output.bias", f"blk.{fields['*.block_count']}.attn_norm.weight")]
    # The layers that share another's keys and values may still store their own.
    optional = re.compile(
        r"output\.weight|rope_freqs\.weight" + (r"|blk\.[23]\.attn_[kv].*" if name == "gemma4" else "")
    )
    changes += [(each, None) for each in sample(tensors, 3, name) if not optional.fullmatch(each)]
    no_tokens = dict.fromkeys(key for key in fields if key.startswith("tokenizer."))
    taken = [
        key
        for key, value in changes
        if not isinstance(outcome(rewrite(name, tmp_path / "m.gguf", no_tokens, {key: value})), str)
    ]
    assert not taken


@pytest.mark.parametrize("name", NAMES)
def test_a_header_with_a_flipped_bit_is_read_or_refused(name, tmp_path):
    """Any exception but ModelError fails this, and so does the timeout."""
    vocabulary = {f"tokenizer.ggml.{key}": value for key, value in {"tokens": ["a"], "merges": ["a a"]}.items()}
    path = rewrite(
        name, tmp_path / "m.gguf", vocabulary | {"tokenizer.ggml.token_type": [1], "tokenizer.chat_template": "a"}
    )
    reader, data = gguf.GGUFReader(path), path.read_bytes()
    # Half of the flips go to the values of the architecture's keys, since most bytes are names.
    values = {
        field.offset + sum(part.nbytes for part in field.parts) - 1 - byte
        for key, field in reader.fields.items()
        if not key.startswith(("GGUF.", "general.", "tokenizer."))
        for byte in range(4)
    }
    anywhere = random.Random(name).sample(range(8 * reader.data_offset), 1500)
    bits = sample(anywhere, 25, name) + sample([8 * byte + bit for byte in values for bit in range(8)], 25, name)
    refused = 0
    for bit in bits:
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        (tmp_path / "flipped.gguf").write_bytes(flipped)
        refused += isinstance(outcome(tmp_path / "flipped.gguf"), str)
    assert len(bits) // 2 < refused < len(bits)
