"""This module reads from sentence-transformers' files how a model embeds a text or scores a pair of texts."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..errors import ModelError
from ..kernels import ops
from .config import ModelConfig, Unimplemented
from .files import ModelFiles, read_json_list

_MODES: dict[str, ops.Pooling] = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_SWITCHES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}  # older pooling_mode_* flags


class Dense(NamedTuple):
    folder: str
    outputs: int
    bias: bool
    tanh: bool


@dataclass(frozen=True)
class Pooling:
    """These settings describe an embedding or reranking model. A reranker's classifier does its own pooling."""

    task: Literal["embed", "rerank"]
    mode: ops.Pooling = "mean"
    dense: tuple[Dense, ...] = ()
    normalizes: bool = False
    sigmoid: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    lowercase: bool = False
    longest: int | None = None  # the maximum input length, in tokens


def read_pooling(files: ModelFiles, config: ModelConfig, is_encoder: bool) -> Pooling | None:
    """Returns None for a model that only generates. An encoder defaults to mean pooling, as in
    sentence-transformers."""
    classifies = any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures", ()))
    path = files.find("modules.json")
    if not (path or classifies or is_encoder):
        return None
    modules = [ModelConfig(files.name, each, "modules.json") for each in (read_json_list(path) if path else ())]
    settings = _section(files, "config_sentence_transformers.json")
    inputs = _section(files, "sentence_bert_config.json")
    stated = inputs.get("max_seq_length") or files.json("tokenizer_config.json").get("model_max_length")
    fields: dict[str, Any] = {
        "prompts": {str(name): str(text or "") for name, text in settings.section("prompts").fields.items()},
        "default_prompt": settings.get("default_prompt_name"),
        "lowercase": bool(inputs.get("do_lower_case")),
        "longest": stated if type(stated) is int and stated > 1 else None,
    }
    if "message" in inputs.section("modality_config").fields:
        raise inputs.unimplemented("modality_config", "texts that go through no chat template")
    if classifies and len(modules) <= 1:
        return Pooling("rerank", sigmoid=_has_sigmoid(config, settings), **fields)
    return Pooling("embed", **fields, **_read_modules(files, modules))


def _section(files: ModelFiles, name: str) -> ModelConfig:
    return ModelConfig(files.name, files.json(name), name)


def _class_name(dotted: object) -> str:
    return str(dotted).rpartition(".")[2]


def _has_sigmoid(config: ModelConfig, settings: ModelConfig) -> bool:
    labels = len(config.section("id2label").fields) or config.count("num_labels", 2)
    if labels != 1:
        raise Unimplemented(f"{config.model} is a classifier of {labels} labels, and a reranker has one.")
    named = (
        settings.get("activation_fn")
        or config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    if _class_name(named) not in ("Sigmoid", "Identity"):
        raise Unimplemented(f"{config.model} puts its scores through {named}, and headrace implements only a sigmoid.")
    return _class_name(named) == "Sigmoid"


def _read_modules(files: ModelFiles, modules: list[ModelConfig]) -> dict[str, Any]:
    if not modules:
        return {}
    kinds = [_class_name(module.get("type")) for module in modules]
    normalizes = kinds[-1] == "Normalize"
    dense = modules[2:-1] if normalizes else modules[2:]
    if kinds[: 2 + len(dense)] != ["Transformer", "Pooling", *["Dense"] * len(dense)] or modules[0].get("path"):
        raise Unimplemented(
            f"modules.json of {files.name} has {', '.join(kinds)}. headrace implements a Transformer in the model's "
            "own folder, a Pooling, any Dense layers and a Normalize, in that order."
        )
    pooling = _module_config(files, modules[1])
    return {
        "mode": _mode(pooling),
        "pools_prompt": bool(pooling.get("include_prompt", True)),
        "dense": tuple(_dense(module.get("path"), _module_config(files, module)) for module in dense),
        "normalizes": normalizes,
    }


def _module_config(files: ModelFiles, module: ModelConfig) -> ModelConfig:
    if not isinstance(module.get("path"), str) or not module.get("path"):
        raise ModelError(f"modules.json of {files.name} gives no folder for {module.get('type')}.")
    files.require(name := f"{module.get('path')}/config.json")
    return _section(files, name)


def _mode(pooling: ModelConfig) -> ops.Pooling:
    switched = [
        name.removeprefix("pooling_mode_") for name, on in pooling.fields.items() if on is True and "mode" in name
    ]
    modes = pooling.get("pooling_mode") or [_SWITCHES.get(name, name) for name in switched] or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise Unimplemented(f"{pooling.model} pools by {mode}, and headrace implements one of {', '.join(_MODES)}.")
    return _MODES[mode]


def _dense(folder: str, layer: ModelConfig) -> Dense:
    layer.expect("use_residual", False)
    layer.expect("module_input_name", "sentence_embedding")
    activation = _class_name(layer.get("activation_function", "Tanh"))
    if activation not in ("Tanh", "Identity"):
        raise layer.unimplemented("activation_function", "only Tanh or Identity")
    return Dense(folder, layer.count("out_features"), bool(layer.get("bias", True)), activation == "Tanh")
