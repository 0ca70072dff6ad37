"""Finds out whether a model can be batched on our KV cache, by trying a tiny random copy of it.

The copy's windows, chunks and other lengths are scaled down, so that a few dozen tokens exceed them all.
"""

import copy
import re
from array import array
from typing import Any, NamedTuple

import torch
import transformers
from transformers.initialization import no_init_weights

from ...errors import describe
from ...kernels.backend import Numerics
from ...kernels.reference.eager import EagerStep
from ...kernels.rowmajor import page_bytes, view_pages
from ...kernels.step import Span
from .batched import LAYER_TYPES, PagedModel, Unfit, layer_pages
from .outline import Outline, differ

_TOKENS, _LENGTH, _VOCABULARY = 48, 10, 64
_MOST_PARAMETERS = 50_000_000
_LENGTHS = re.compile("window(?!_(pattern|layers))|chunk_size$|floor_scale|original_max_position|index_topk")
_SIZES = {
    re.compile("intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_ff$|_rank$"): 32,
    re.compile("^(num|n|moe_num)_(local_|routed_)?experts$"): 8,
    re.compile("experts_per_tok|^moe_(top_?)?k$|^(n|topk)_group$"): 2,
    re.compile("vocab_size"): _VOCABULARY,
    re.compile("(pad|bos|eos)_token_id"): 0,
}


class Verdict(NamedTuple):
    obstacle: str | None  # why the model can't be batched
    slides: bool = True  # whether the model really applies its config's `sliding_window`


def judge(outline: Outline) -> Verdict:
    text, empty = outline.text, outline.empty
    if odd := [kind for kind in getattr(text, "layer_types", None) or () if kind not in LAYER_TYPES]:
        return Verdict(f"its layer_types include {odd[0]}")
    if re.search("longrope|dynamic", str(getattr(text, "rope_parameters", ""))):
        return Verdict("its rope_parameters would change with the batch")
    if not empty._supports_attention_backend and not empty._can_set_attn_implementation():
        return Verdict("it does not use transformers' attention interface")
    if text.model_type in transformers.CONFIG_MAPPING and type(text) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return Verdict("transformers can't build its text model alone")
    try:
        model = _miniature(outline)
    except Exception as error:
        return Verdict(f"no small copy of it could be made to check ({describe(error)[:120]})")
    try:
        tokens = torch.randint(1, _VOCABULARY, (2, _TOKENS), generator=torch.Generator().manual_seed(0))
        with torch.inference_mode():
            expected = torch.stack([model(row[None], use_cache=False).logits[0] for row in tokens])
        for slides in (True, False):
            if not differ(_batched_logits(model, tokens.tolist(), expected.shape[-1], slides), expected, 0.001):
                return Verdict(None, slides)
    except Unfit as error:
        return Verdict(str(error))
    except Exception as error:
        return Verdict(f"it does not fit our paged attention ({describe(error)[:120]})")
    return Verdict("a small copy of it gives other logits on a paged cache than by itself")


def _miniature(outline: Outline) -> Any:
    config = copy.deepcopy(outline.text)
    _scale(vars(config))
    # The number of heads stays, since other fields may depend on it.
    heads, width = config.num_attention_heads, config.hidden_size
    if width > 16 * heads and width % heads == 0:
        if vars(config).get("head_dim") == width // heads:
            config.head_dim = 16
        if getattr(config, "rotary_dim", None):
            config.rotary_dim = 8
        config.hidden_size = 16 * heads
    options = {"trust_remote_code": outline.trust_remote_code, "attn_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config, **options).num_parameters()
    if size > _MOST_PARAMETERS:
        _keep_layers(config, max(1, config.num_hidden_layers * _MOST_PARAMETERS // size))
    with no_init_weights():  # they are drawn below
        model = transformers.AutoModelForCausalLM.from_config(config, **options)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            is_matrix = parameter.ndim > 1
            parameter.normal_(
                0 if is_matrix else 1, parameter.shape[-1] ** -0.5 if is_matrix else 0.1, generator=generator
            )
    return model.eval()


def _scale(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            _scale(value)
        elif type(value) is int and _LENGTHS.search(str(name)):
            fields[name] = min(value, _LENGTH)
        elif type(value) is int:
            fields[name] = min([value, *(size for pattern, size in _SIZES.items() if pattern.search(str(name)))])


def _keep_layers(config: Any, count: int) -> None:
    """Cuts the model to `count` layers, but keeps at least four, and enough to include every kind of layer."""
    layers = config.num_hidden_layers
    by_layer = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == layers}
    count = max([count, 4, *(value.index(kind) + 1 for value in by_layer.values() for kind in value)])
    config.num_hidden_layers = min(count, layers)
    for name, value in by_layer.items():
        setattr(config, name, value[:count])


def _batched_logits(model: Any, prompts: list[list[int]], vocabulary: int, slides: bool) -> torch.Tensor:
    """Runs two requests on a paged KV cache. They share each step, at different positions."""
    numerics, views = Numerics(torch.device("cpu"), torch.float32), {}
    for pages in layer_pages(model.config):
        views[pages] = view_pages(pages, numerics, torch.zeros(6, page_bytes(pages, numerics), dtype=torch.uint8), 0)
    paged, step = PagedModel(model, model.config, views, slides), EagerStep(numerics.device)
    logits = torch.empty(2, _TOKENS, vocabulary)
    tables = [[array("i", [0, 2, 4])], [array("i", [5, 3, 1])]]
    for ranges in [((0, 7), (0, 30)), ((7, 8), (30, 47)), ((8, _TOKENS), (47, _TOKENS))]:
        spans = [Span(a, prompts[i][a:b], tables[i], b - a) for i, (a, b) in enumerate(ranges)]
        step.begin(spans)
        rows = paged.logits(step)
        for request, (span, own) in enumerate(zip(spans, rows.split_with_sizes([each.logit_rows for each in spans]))):
            logits[request, span.start : span.end] = own
    return logits
