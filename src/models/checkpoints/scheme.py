"""This module reads each layer's encoding from quantization_config. An unknown setting is an error that names it."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...kernels.encoding import Encoding
from ..config import ModelConfig

WHOLE_ROW = 2**30  # the group size that means one scale per row
FP8 = Encoding(8, WHOLE_ROW, "e4m3", "float32", zero=0)
MXFP4 = Encoding(4, 32, "e2m1", "e8m0", zero=0)
NVFP4 = Encoding(4, 16, "e2m1", "e4m3", zero=0, has_factors=True)
NF4 = Encoding(4, 64, "nf4", "float32", zero=0)
_MODELOPT = dict.fromkeys(["FP8", "FP8_PB_WO", "FP8_PER_CHANNEL_PER_TOKEN"], FP8) | {
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
_COMPRESSED_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mixed-precision",
)  # fmt: skip
_LEFT_OUT = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "llm_int8_skip_modules")


class _Rule(NamedTuple):
    names: re.Pattern[str]
    encoding: Encoding | None


class Scheme:
    """A scheme maps layers to encodings. The first rule that matches a layer's name decides.

    Other layers get the default encoding, except for embeddings, LM heads and routers, which stay unquantized.
    """

    def __init__(self, config: ModelConfig) -> None:
        self.settings = settings = config.section("quantization_config")
        if settings.fields and not settings.get("quant_method"):
            raise settings.error("quant_method", "headrace can't tell what format its quantization_config describes")
        methods = ("awq", "gptq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "modelopt", "bitsandbytes")
        settings.expect("quant_method", *methods)
        self.method: str | None = settings.get("quant_method")
        self.fp8_block = _block_size(settings, "weight_block_size")
        self._rules = [_Rule(_names(settings, field), None) for field in _LEFT_OUT if settings.get(field)]
        self._usual = self._read()

    def encoding(self, layer: str, is_usual: bool) -> Encoding | None:
        # A multimodal checkpoint's config names the layers with the prefix that they have in its files.
        spellings = [layer, f"language_model.{layer}", layer.replace("model.", "model.language_model.", 1)]
        rule = next((rule for rule in self._rules if any(map(rule.names.match, spellings))), None)
        if rule:
            return rule.encoding
        return self._usual if is_usual else None

    def _read(self) -> Encoding | None:
        settings = self.settings
        match self.method:
            case "awq":
                settings.expect("version", "gemm", "GEMM")
                settings.expect("bits", 4)
                return _integers(settings)
            case "gptq":
                return self._gptq()
            case "compressed-tensors":
                return self._compressed()
            case "modelopt":
                return self._modelopt()
            case "bitsandbytes":
                if not settings.get("load_in_4bit", settings.get("_load_in_4bit")):
                    raise settings.unimplemented("load_in_8bit", "only the 4-bit formats of bitsandbytes")
                return NF4
        return {"fp8": FP8, "fbgemm_fp8": FP8, "mxfp4": MXFP4}.get(self.method or "")

    def _gptq(self) -> Encoding:
        settings, dynamic = self.settings, self.settings.section("dynamic")
        settings.expect("checkpoint_format", "gptq", "gptq_v2")
        settings.expect("pack_dtype", "int32")
        for pattern in sorted(dynamic.fields, key=lambda pattern: not pattern.startswith("-:")):
            own = ModelConfig(settings.model, settings.fields | dynamic.section(pattern).fields)
            names = _compile(settings, "dynamic", [re.sub("^[+-]:", "", pattern)])
            self._rules.append(_Rule(names, None if pattern.startswith("-:") else _integers(own)))
        if settings.get("lm_head"):
            self._rules.append(_Rule(re.compile("lm_head"), _integers(settings)))
        return _integers(settings)

    def _compressed(self) -> Encoding | None:
        settings, groups, usual = self.settings, self.settings.section("config_groups"), None
        settings.expect("format", *_COMPRESSED_FORMATS)
        settings.expect("transform_config", {})
        settings.section("sparsity_config").expect("format", "dense")
        for group in map(groups.section, groups.fields):
            weights = group.section("weights")
            self.fp8_block = self.fp8_block or _block_size(weights, "block_structure")
            encoding = _compressed_encoding(weights) if weights.fields else None
            self._rules.append(_Rule(_names(group, "targets"), encoding))
            if "Linear" in group.get("targets", ["Linear"]):
                usual = encoding
        return usual

    def _modelopt(self) -> Encoding | None:
        settings, layers = self.settings, self.settings.section("quantized_layers")
        settings.expect("quant_algo", *_MODELOPT, "MIXED_PRECISION")
        by_algorithm: dict[str, list[str]] = {}
        for name in layers.fields:
            layers.section(name).expect("quant_algo", *_MODELOPT)
            by_algorithm.setdefault(layers.section(name).get("quant_algo", "FP8"), []).append(name)
        for algorithm, names in by_algorithm.items():
            self._rules.append(
                _Rule(_compile(settings, "quantized_layers", map(_pattern, names)), _MODELOPT[algorithm])
            )
        return _MODELOPT.get(settings.get("quant_algo"))


def _integers(settings: ModelConfig, bits: str = "bits", group: int = 128) -> Encoding:
    settings.expect(bits, 4, 8)
    by_row = settings.get("group_size", group) == -1
    return Encoding(settings.count(bits, 4), WHOLE_ROW if by_row else settings.count("group_size", group))


def _compressed_encoding(weights: ModelConfig) -> Encoding:
    weights.expect("type", "int", "float")
    if weights.get("type", "int") == "int":
        return _integers(weights, "num_bits", group=-1)
    weights.expect("num_bits", 4, 8)
    if weights.get("num_bits") != 4:
        return FP8
    weights.expect("group_size", NVFP4.group, MXFP4.group)
    return MXFP4 if weights.get("group_size") == MXFP4.group else NVFP4


def _block_size(settings: ModelConfig, field: str) -> tuple[int, int] | None:
    match settings.get(field):
        case None:
            return None
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    raise settings.error(field, "it must be two positive whole numbers")


def _pattern(name: str) -> str:
    """Converts an entry of a layer list to a regex.

    An entry is "re:" and a regex, or a glob or name that matches a layer, one of its parents, or the end of its path.
    """
    if name.startswith("re:"):
        return name[3:]
    return rf"(.*\.)?{fnmatch.translate(name)[:-2]}(\.|$)"


def _names(settings: ModelConfig, field: str) -> re.Pattern[str]:
    names: Any = settings.get(field, [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise settings.error(field, "it must list names")
    return _compile(settings, field, map(_pattern, names))


def _compile(settings: ModelConfig, field: str, patterns: Iterable[str]) -> re.Pattern[str]:
    try:
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")
    except re.error as error:
        raise settings.error(field, f"it has a pattern that is not valid ({error})") from error
