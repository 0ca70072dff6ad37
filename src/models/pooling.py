"""This module reads from sentence-transformers' files how a model embeds a text or scores a pair of texts.

A setting that is neither read nor listed as harmless is refused by name.
"""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..errors import ModelError
from ..kernels import ops
from .config import ModelConfig, Unimplemented
from .files import ModelFiles, read_json_list, read_text

_MODES: dict[str, ops.Pooling] = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
# Older releases wrote a pooling_mode_* flag for each mode.
_SWITCHES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "lasttoken": "lasttoken"}
_SWITCHES |= {"mean_sqrt_len_tokens": "mean_sqrt_len_tokens", "weightedmean_tokens": "weightedmean"}
# The Transformer module's settings are in the first of these files that exists.
_INPUT_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_HARMLESS_SETTINGS = "__version__ requirements similarity_fn_name keep_in_fp32_modules"
_HARMLESS_LOADING = "trust_remote_code dtype torch_dtype attn_implementation use_cache use_fast padding_side"


class _Output(NamedTuple):
    """This is what the Transformer module must hand to the next one."""

    tasks: tuple[str, ...]
    of_model: str
    name: str


_HIDDEN_STATES = _Output(("feature-extraction",), "last_hidden_state", "token_embeddings")
_SCORES = _Output(("sequence-classification",), "logits", "scores")
_LOGITS = _Output(("text-generation", "any-to-any"), "logits", "causal_logits")


class Messages(NamedTuple):
    """These settings say how a text, or a pair of texts, is put through a chat template."""

    as_parts: bool  # a message's content is a list of parts, and not a string
    template: str | None  # its source, unless it is the tokenizer's default template
    variables: dict[str, Any]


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
    dimensions: int | None = None  # a vector is cut to this width by default, after it is normalized
    messages: Messages | None = None
    scored_tokens: tuple[int, ...] = ()  # a score is the first one's logit, minus the second one's if there are two


def read_pooling(files: ModelFiles, config: ModelConfig, is_encoder: bool) -> Pooling | None:
    """Returns None for a model that only generates. An encoder defaults to mean pooling, as in
    sentence-transformers."""
    classifies = any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures", ()))
    if not (path := files.find("modules.json")):
        if classifies:
            return Pooling("rerank", sigmoid=_has_sigmoid(_one_label(config), None), longest=_longest(files))
        return Pooling("embed", longest=_longest(files)) if is_encoder else None
    modules = [ModelConfig(files.name, each, "modules.json") for each in read_json_list(path)]
    kinds = list(map(_kind, modules))
    settings = _section(files, "config_sentence_transformers.json")
    fields: dict[str, Any]
    if kinds == ["Transformer", "LogitScore"] and not is_encoder:
        output = _LOGITS
        fields = _reranking(settings, config) | {"scored_tokens": _tokens(_module_config(files, modules[1]), config)}
    elif kinds == ["Transformer"] and classifies:
        output, fields = _SCORES, _reranking(settings, _one_label(config))
    else:
        settings.expect("model_type", "SentenceTransformer")
        output = _HIDDEN_STATES
        fields = {"task": "embed", "dimensions": settings.count("truncate_dim", 0) or None}
        fields |= _read_modules(files, modules, kinds)
    modules[0].expect("path", "")
    fields["prompts"] = {str(name): str(text or "") for name, text in settings.section("prompts").fields.items()}
    fields["default_prompt"] = settings.get("default_prompt_name")
    settings.refuse_unread(_HARMLESS_SETTINGS)
    return Pooling(**fields, **_read_inputs(files, output))


def _section(files: ModelFiles, name: str) -> ModelConfig:
    return ModelConfig(files.name, files.json(name), name)


def _class_name(dotted: object) -> str:
    return str(dotted).rpartition(".")[2]


def _kind(module: ModelConfig) -> str:
    """A checkpoint's own code may give a class the name of one of the library's."""
    if not str(module.get("type")).startswith("sentence_transformers."):
        raise module.unimplemented("type", "only the modules of sentence-transformers itself")
    module.refuse_unread("idx name path kwargs")
    return _class_name(module.get("type"))


def _module_config(files: ModelFiles, module: ModelConfig) -> ModelConfig:
    if not isinstance(module.get("path"), str) or not module.get("path"):
        raise ModelError(f"modules.json of {files.name} gives no folder for {module.get('type')}.")
    files.require(name := f"{module.get('path')}/config.json")
    return _section(files, name)


def _read_inputs(files: ModelFiles, output: _Output) -> dict[str, Any]:
    """Reads the Transformer module's settings, which say how a text becomes tokens."""
    inputs = _section(files, next((name for name in _INPUT_FILES if files.json(name)), _INPUT_FILES[0]))
    inputs.expect("transformer_task", *output.tasks)
    inputs.expect("module_output_name", output.name)
    modalities, processing = inputs.section("modality_config"), inputs.section("processing_kwargs")
    modality = modalities.section("message" if modalities.get("message") else "text")
    modality.expect("method", "forward")
    modality.expect("method_output_name", output.of_model)
    messages = None
    if modalities.get("message"):
        inputs.expect("do_lower_case", False)
        messages = _messages(files, modality, processing.section("chat_template"))

    text, common = processing.section("text"), processing.section("common")
    tokenizer = inputs.section("tokenizer_args" if inputs.get("tokenizer_args") else "processor_kwargs")
    lengths = [text.get("max_length"), tokenizer.get("model_max_length"), inputs.get("max_seq_length")]
    fields = {
        "messages": messages,
        "lowercase": bool(inputs.get("do_lower_case")),
        "longest": _longest(files, *lengths),
    }
    for options in (tokenizer, *map(inputs.section, ("model_args", "model_kwargs", "config_args", "config_kwargs"))):
        options.refuse_unread(_HARMLESS_LOADING)
    for options in (text, common):
        options.expect("truncation", True, False, "longest_first")
        options.expect("add_special_tokens", True)
        options.refuse_unread("padding pad_to_multiple_of return_tensors logits_to_keep")
    modality.refuse_unread()
    processing.refuse_unread("chat_template image audio video")
    inputs.refuse_unread("unpad_inputs backend")
    return fields


def _longest(files: ModelFiles, *stated: Any) -> int | None:
    longest = next(filter(None, stated), None) or files.json("tokenizer_config.json").get("model_max_length")
    return longest if type(longest) is int and longest > 1 else None


def _messages(files: ModelFiles, modality: ModelConfig, options: ModelConfig) -> Messages:
    if modality.get("format") not in ("flat", "structured"):
        raise modality.unimplemented("format", "only flat or structured messages")
    options.expect("restore_suffix", True)
    options.expect("continue_final_message", False)
    options.expect("max_length")
    template = options.get("chat_template", "default")
    if template == "default":
        template = None
    elif re.fullmatch(r"[\w-]+", str(template)):
        template = read_text(files.require(f"additional_chat_templates/{template}.jinja"))
    return Messages(modality.get("format") == "structured", template, options.fields)


def _reranking(settings: ModelConfig, config: ModelConfig) -> dict[str, Any]:
    settings.expect("model_type", "CrossEncoder", "SentenceTransformer")
    return {"task": "rerank", "sigmoid": _has_sigmoid(config, settings.get("activation_fn"))}


def _one_label(config: ModelConfig) -> ModelConfig:
    labels = len(config.section("id2label").fields) or config.count("num_labels", 2)
    if labels != 1:
        raise Unimplemented(f"{config.model} is a classifier of {labels} labels, and a reranker has one.")
    return config


def _has_sigmoid(config: ModelConfig, named: str | None) -> bool:
    named = (
        named
        or config.section("sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function", "Sigmoid")
    )
    if _class_name(named) not in ("Sigmoid", "Identity"):
        raise Unimplemented(f"{config.model} puts its scores through {named}, and headrace implements only a sigmoid.")
    return _class_name(named) == "Sigmoid"


def _tokens(score: ModelConfig, config: ModelConfig) -> tuple[int, ...]:
    names = ["true_token_id", *(["false_token_id"] if score.get("false_token_id") is not None else [])]
    for name in names:
        if type(score.get(name)) is not int or not 0 <= score.get(name) < config.count("vocab_size"):
            raise score.error(name, "it must be a token of the vocabulary")
    score.expect("module_input_name", _LOGITS.name)
    score.refuse_unread()
    return tuple(map(score.get, names))


def _read_modules(files: ModelFiles, modules: list[ModelConfig], kinds: list[str]) -> dict[str, Any]:
    normalizes = kinds[-1:] == ["Normalize"]
    dense = modules[2:-1] if normalizes else modules[2:]
    if kinds[: 2 + len(dense)] != ["Transformer", "Pooling", *["Dense"] * len(dense)]:
        raise Unimplemented(
            f"modules.json of {files.name} has {', '.join(kinds) or 'no modules'}. headrace implements a Transformer, "
            "a Pooling, any Dense layers and a Normalize, in that order, or a decoder's Transformer and a LogitScore."
        )
    if normalizes and (folder := modules[-1].get("path")):
        _check_on_the_vector(_section(files, f"{folder}/config.json"))
    pooling = _module_config(files, modules[1])
    fields = {
        "mode": _mode(pooling),
        "pools_prompt": bool(pooling.get("include_prompt", True)),
        "dense": tuple(_dense(module.get("path"), _module_config(files, module)) for module in dense),
        "normalizes": normalizes,
    }
    pooling.refuse_unread("embedding_dimension word_embedding_dimension")
    return fields


def _mode(pooling: ModelConfig) -> ops.Pooling:
    switched = [mode for name, mode in _SWITCHES.items() if pooling.get(f"pooling_mode_{name}")]
    modes = pooling.get("pooling_mode") or switched or "mean"
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode not in _MODES:
        raise Unimplemented(f"{pooling.model} pools by {mode}, and headrace implements one of {', '.join(_MODES)}.")
    return _MODES[mode]


def _dense(folder: str, layer: ModelConfig) -> Dense:
    activation = _class_name(layer.get("activation_function", "Tanh"))
    if activation not in ("Tanh", "Identity"):
        raise layer.unimplemented("activation_function", "only Tanh or Identity")
    dense = Dense(folder, layer.count("out_features"), bool(layer.get("bias", True)), activation == "Tanh")
    _check_on_the_vector(layer, harmless="in_features")
    return dense


def _check_on_the_vector(module: ModelConfig, harmless: str = "") -> None:
    """A module may be set to work on each token's state, or to put its result beside the vector."""
    module.expect("module_input_name", "sentence_embedding")
    module.expect("module_output_name", "sentence_embedding")
    module.refuse_unread(harmless)
