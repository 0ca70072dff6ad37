"""Finds a checkpoint's quantization config, and reads it into a scheme.

There is one reader for each tool's format. A setting that the reader doesn't ask for is refused by name, unless it is
listed as harmless. Harmless settings say how the weights were calibrated, how activations or the KV cache were
quantized, which kernels to use, or something that the tensors themselves show.
"""

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any

from ...kernels.encoding import Encoding
from ..config import ModelConfig
from ..files import ModelFiles
from .scheme import FP8, MXFP4, NF4, NVFP4, WHOLE_ROW, Layout, Matcher, Scheme

_LABEL = "The quantization config"
_LEFT_OUT = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")
_SYNONYMS = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "method": "quant_method"}
_MODELOPT = dict.fromkeys(["FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN"], FP8) | {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision",
)  # fmt: skip

# These come from transformers, AutoGPTQ, GPTQModel and AutoAWQ, and the lines from autoround_version on from
# AutoRound.
_HARMLESS_INTEGERS = """
    sym zero_point desc_act static_groups act_group_aware true_sequential damp_percent damp_auto_increment mse meta
    fallback hessian gptaq foem dataset tokenizer batch_size pad_token_id model_seqlen max_input_length
    cache_block_outputs block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize
    model_name_or_path model_file_base_name backend use_cuda_fp16 use_exllama disable_exllama exllama_config
    version do_fuse fuse_max_seq_len modules_to_fuse
    pack_impl device offload_to_disk offload_to_disk_path mock_quantization fail_safe failsafe hyb_act v2 v2_alpha
    v2_memory_device gptaq_alpha gptaq_memory_device hessian_chunk_size hessian_chunk_bytes hessian_use_bfloat16_staging
    vram_strategy dense_vram_strategy dense_vram_strategy_devices moe_vram_strategy moe_vram_strategy_devices moe
    gc_mode wait_for_submodule_finalizers auto_forward_data_parallel scale_search_chunked_activations
    autoround_version provider amp iters lr minmax_lr nsamples seqlen seed gradient_accumulate_steps low_gpu_mem_usage
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input enable_torch_compile enable_alg_ext scale_dtype
    data_type act_bits act_data_type act_dynamic act_group_size act_sym quant_block_list to_quant_block_names
    supported_types train_bs static_kv_dtype static_attention_dtype disable_opt_rtn
"""
_HARMLESS_FP8 = """
    activation_scheme activation_scale_ub act_per_tensor weight_per_tensor kv_cache_scheme fmt scale_fmt store_dtype
    dequantize
"""
_HARMLESS_BITSANDBYTES = """
    bnb_4bit_compute_dtype bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant
    llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_threshold
"""
# ModelOpt's config_groups repeat its quant_algo, for engines that read compressed-tensors.
_HARMLESS_MODELOPT = """
    producer quant_library config_groups kv_cache_quant_algo kv_cache_scheme kv_cache_quantized_layers
    kv_cache_schema_version kv_cache_deployment_supported
"""
_HARMLESS_COMPRESSED = """
    version quantization_status global_compression_ratio kv_cache_scheme run_compressed dequantize
    use_optimized_inference
"""
_HARMLESS_WEIGHTS = "strategy actorder dynamic observer observer_kwargs scale_dtype zp_dtype"


def find_quantization_config(files: ModelFiles, config: ModelConfig) -> dict[str, Any]:
    """Returns config.json's settings, completed from the file that their tool writes beside it, if there is one."""
    name = "quantization_config" if config.get("quantization_config") else "compression_config"
    own = _usual_spelling(config.section(name))
    method = own.get("quant_method")
    if method == "fp8" and config.get("expert_dtype"):
        return {"expert_dtype": config.get("expert_dtype")} | own
    # Only a few old checkpoints have nothing but quantize_config.json, so the hub is not asked for it on every start.
    if method in ("gptq", "awq") or (not method and files.find("quantize_config.json", download=False)):
        beside = {"quant_method": "gptq"} | _usual_spelling(_file(files, "quantize_config.json"))
        if len({str(each["checkpoint_format"]).lower() for each in (own, beside) if "checkpoint_format" in each}) > 1:
            raise config.section(name).error("checkpoint_format", "quantize_config.json names another")
        return beside | own
    if method in (None, "modelopt") and (beside := _usual_spelling(_file(files, "hf_quant_config.json"))):
        return {"quant_method": "modelopt"} | beside | own
    return own


def _file(files: ModelFiles, name: str) -> ModelConfig:
    return ModelConfig(files.name, files.json(name), name)


def _usual_spelling(settings: ModelConfig) -> dict[str, Any]:
    """ModelOpt nests its settings, and early releases of it and of bitsandbytes wrote no quant_method."""
    fields = settings.fields | {"quantization": None} | settings.section("quantization").fields
    implied = {usual: fields.pop(name) for name, usual in _SYNONYMS.items() if name in fields}
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        implied["quant_method"] = "bitsandbytes"
    elif "quant_algo" in fields:
        implied["quant_method"] = "modelopt"
    return implied | {name: value for name, value in fields.items() if value is not None}


def read_scheme(config: ModelConfig) -> Scheme:
    settings = ModelConfig(config.model, _usual_spelling(config.section("quantization_config")), _LABEL)
    if not settings.fields:
        return Scheme()
    if not settings.get("quant_method"):
        raise settings.error("quant_method", "headrace can't tell what format it describes")
    settings.expect("quant_method", *_READERS)
    reader, harmless = _READERS[settings.get("quant_method")]
    scheme = reader(settings)
    settings.refuse_unread(harmless)
    return scheme


def _awq_or_gptq(settings: ModelConfig) -> Scheme:
    method, dynamic = settings.get("quant_method"), settings.section("dynamic")
    formats = ("gemm",) if method == "awq" else ("gptq", "gptq_v2")
    names = ("version", "format", "checkpoint_format") if method == "awq" else ("checkpoint_format", "format")
    named = {name: str(settings.get(name)).lower() for name in names if settings.get(name)}
    for name in named:
        if named[name] not in formats:
            raise settings.unimplemented(name, f"only {' or '.join(formats)}")
    version = next(iter(named.values()), formats[0])
    settings.expect("packing_format", f"auto_round:auto_{method}")
    if settings.get("backend") == "llm-awq":
        raise settings.unimplemented("backend", "only AutoAWQ's GEMM layout")

    def layout(own: ModelConfig) -> Layout:
        own.expect("pack_dtype", "int32")
        own.expect("bits", *((4,) if method == "awq" else (4, 8)))
        return Layout(_integers(own, own.count("bits", 4), group=128), zeros_minus_one=version == "gptq")

    scheme = Scheme(method, layout(settings), left_out=_left_out(settings))
    inherited = {name: settings.get(name) for name in ("bits", "group_size")}
    for pattern in dynamic.fields:
        matcher = _regex(settings, "dynamic", [re.sub("^[+-]:", "", pattern)])
        if pattern.startswith("-:"):
            scheme.left_out.append(matcher)
        else:
            own = ModelConfig(settings.model, inherited | dynamic.section(pattern).fields, _LABEL)
            scheme.rules.append((matcher, layout(own)))
            own.refuse_unread(_HARMLESS_INTEGERS)
    if settings.get("lm_head"):
        scheme.rules.append(("lm_head".__eq__, layout(settings)))
    return scheme


def _fp8(settings: ModelConfig) -> Scheme:
    """DeepSeek V4 has its experts in MXFP4, or in NVFP4 where ModelOpt has converted them, and FP8 elsewhere."""
    settings.expect("expert_dtype", "fp8", "fp4")
    settings.expect("moe_quant_algo", "NVFP4")
    rules = [(_globs(settings, "modules_to_convert"), Layout(FP8))]
    layout = Layout(FP8, _block_size(settings, "weight_block_size"))
    is_expert = re.compile(r"\.experts\.").search
    if settings.get("moe_quant_algo"):  # ModelOpt's fields are about the experts alone, and their tensors show it all
        for name in f"{_HARMLESS_MODELOPT} quant_algo quantized_layers group_size ignore".split():
            settings.get(name)
        return Scheme("fp8", layout, [(is_expert, Layout(NVFP4))])
    if settings.get("expert_dtype") == "fp4":
        rules.append((is_expert, Layout(MXFP4)))
    return Scheme(settings.get("quant_method"), layout, rules, _left_out(settings))


def _mxfp4(settings: ModelConfig) -> Scheme:
    return Scheme("mxfp4", Layout(MXFP4), left_out=_left_out(settings))


def _bitsandbytes(settings: ModelConfig) -> Scheme:
    if not settings.get("load_in_4bit", settings.get("_load_in_4bit")):
        raise settings.unimplemented("load_in_8bit", "only the 4-bit formats of bitsandbytes")
    return Scheme("bitsandbytes", Layout(NF4), left_out=_left_out(settings))


def _modelopt(settings: ModelConfig) -> Scheme:
    settings.expect("quant_algo", *_MODELOPT, "MIXED_PRECISION")
    layers = settings.section("quantized_layers")
    names: dict[Layout | None, list[str]] = {}
    for name in layers.fields:
        own = layers.section(name)
        own.expect("quant_algo", *_MODELOPT)
        names.setdefault(_modelopt_layout(own), []).append(name)
        own.refuse_unread()
    rules = [(_regex(settings, "quantized_layers", map(_glob, own)), layout) for layout, own in names.items() if layout]
    return Scheme("modelopt", _modelopt_layout(settings), rules, _left_out(settings))


def _modelopt_layout(settings: ModelConfig) -> Layout | None:
    algorithm, group = settings.get("quant_algo"), settings.count("group_size", 0)
    if _MODELOPT.get(algorithm) == NVFP4:
        settings.expect("group_size", NVFP4.group)
    block = (group, group) if algorithm == "FP8_PB_WO" and group else None
    return Layout(_MODELOPT[algorithm], block) if algorithm in _MODELOPT else None


def _compressed(settings: ModelConfig) -> Scheme:
    """A target or an ignored layer is a whole name, "re:" and a regex, or a class. They take priority in that order."""
    settings.expect("format", *_COMPRESSED_FORMATS)
    settings.expect("transform_config", {})
    settings.section("sparsity_config").expect("format", "dense")
    groups = settings.section("config_groups")
    targets: dict[str, Layout] = {}
    for group in map(groups.section, groups.fields):
        group.expect("format", *_COMPRESSED_FORMATS)
        weights = group.section("weights")
        names = _names(group, "targets") or ["Linear"]
        targets |= dict.fromkeys(names, _compressed_layout(weights)) if weights.fields else {}
        group.refuse_unread("input_activations output_activations")
    usual, embedding = targets.pop("Linear", None), targets.pop("Embedding", None)
    patterns = sorted(name for name in targets if name.startswith("re:"))
    rules: list[tuple[Matcher, Layout]] = [
        ({name for name, own in targets.items() if own == layout}.__contains__, layout)
        for layout in set(targets.values())
    ]
    rules += [(_regex(settings, "config_groups", [pattern[3:]]), targets[pattern]) for pattern in patterns]
    if embedding:
        rules.append((re.compile(r"(embed_tokens\w*|embeddings|wte|wpe)$").search, embedding))
    ignored = _names(settings, "ignore")
    left_out = [_regex(settings, "ignore", [name[3:]]) for name in ignored if name.startswith("re:")]
    return Scheme("compressed-tensors", usual, rules, [set(ignored).__contains__, *left_out])


def _compressed_layout(weights: ModelConfig) -> Layout:
    weights.expect("type", "int", "float")
    weights.expect("num_bits", 4, 8)
    bits = weights.count("num_bits", 8)
    if weights.get("type", "int") == "int":
        layout = Layout(_integers(weights, bits, group=-1), asymmetric=not weights.get("symmetric", True))
    elif bits == 4:
        weights.expect("symmetric", True)
        weights.expect("group_size", NVFP4.group, MXFP4.group)
        layout = Layout(MXFP4 if weights.get("group_size") == MXFP4.group else NVFP4)
    else:
        weights.expect("symmetric", True)
        by_group = None if weights.get("group_size", -1) == -1 else (1, weights.count("group_size"))
        layout = Layout(FP8, _block_size(weights, "block_structure") or by_group)
    weights.refuse_unread(_HARMLESS_WEIGHTS)
    return layout


_READERS: dict[str, tuple[Callable[[ModelConfig], Scheme], str]] = {
    "awq": (_awq_or_gptq, _HARMLESS_INTEGERS),
    "gptq": (_awq_or_gptq, _HARMLESS_INTEGERS),
    "compressed-tensors": (_compressed, _HARMLESS_COMPRESSED),
    "fp8": (_fp8, _HARMLESS_FP8),
    "fbgemm_fp8": (_fp8, _HARMLESS_FP8),
    "mxfp4": (_mxfp4, "dequantize"),
    "modelopt": (_modelopt, _HARMLESS_MODELOPT),
    "bitsandbytes": (_bitsandbytes, _HARMLESS_BITSANDBYTES),
}


def _integers(settings: ModelConfig, bits: int, group: int) -> Encoding:
    by_row = settings.get("group_size", group) == -1
    return Encoding(bits, WHOLE_ROW if by_row else settings.count("group_size", group))


def _block_size(settings: ModelConfig, field: str) -> tuple[int, int] | None:
    value = settings.get(field)
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}x\d{1,9}", value):
        value = list(map(int, value.split("x")))
    match value:
        case None:
            return None
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise settings.error(field, "it must be two positive whole numbers")


def _left_out(settings: ModelConfig) -> list[Matcher]:
    return [_globs(settings, field) for field in _LEFT_OUT if settings.get(field)]


def _names(settings: ModelConfig, field: str) -> list[str]:
    names = settings.get(field, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.error(field, "it must list names")
    return names


def _glob(name: str) -> str:
    """Converts a glob or a name to a regex, which matches a layer, one of its parents, or the end of its path."""
    return name[3:] if name.startswith("re:") else rf"(.*\.)?{fnmatch.translate(name)[:-2]}(\.|$)"


def _globs(settings: ModelConfig, field: str) -> Matcher:
    """A config may list thousands of plain names, and one regex of them all is slow."""
    names = _names(settings, field)
    plain = {name for name in names if re.fullmatch(r"[\w.]+", name)}
    fits_pattern = _regex(settings, field, (_glob(name) for name in names if name not in plain))

    def matches(layer: str) -> object:
        parts = layer.split(".")
        runs = (".".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts) + 1), 2))
        return not plain.isdisjoint(runs) or fits_pattern(layer)

    return matches


def _regex(settings: ModelConfig, field: str, patterns: Iterable[str]) -> Matcher:
    try:
        return re.compile("|".join(patterns) or "(?!)").match
    except re.error as error:
        raise settings.error(field, f"it has a pattern that is not valid ({error})") from error
