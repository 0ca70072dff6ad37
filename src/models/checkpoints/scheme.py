"""A scheme says how a checkpoint's layers are quantized, in terms that don't depend on the tool that wrote it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ...kernels.encoding import Encoding

WHOLE_ROW = 2**30  # the group size that means one scale per row
FP8 = Encoding(8, WHOLE_ROW, "e4m3", "float32", zero=0)
MXFP4 = Encoding(4, 32, "e2m1", "e8m0", zero=0)
NVFP4 = Encoding(4, 16, "e2m1", "e4m3", zero=0, has_factors=True)
NF4 = Encoding(4, 64, "nf4", "float32", zero=0)

Matcher: TypeAlias = Callable[[str], object]  # its result is true for the names of the layers that it matches


class Layout(NamedTuple):
    """A layout is what the config says about a quantized layer."""

    encoding: Encoding
    block: tuple[int, int] | None = None  # the rows and columns that share an FP8 scale
    asymmetric: bool = False  # a compressed-tensors layer must have zero points
    zeros_minus_one: bool = False  # GPTQ's first format stores each zero point minus one


@dataclass(frozen=True)
class Scheme:
    """The first rule that matches a layer's name gives its layout. Other layers have the usual one."""

    method: str | None = None
    usual: Layout | None = None
    rules: list[tuple[Matcher, Layout]] = field(default_factory=list)
    left_out: list[Matcher] = field(default_factory=list)

    def stored(self, layer: str) -> Layout | None:
        """Returns the layout of a layer whose tensors show that it is quantized, whatever `left_out` says of it."""
        return self._by_rule(layer) or self.usual

    def expected(self, layer: str, is_usual: bool) -> Encoding | None:
        """Predicts an encoding without the tensors. Embeddings, LM heads and routers are not usually quantized."""
        if any(_matches(matcher, layer) for matcher in self.left_out):
            return None
        layout = self.stored(layer) if is_usual else self._by_rule(layer)
        return layout.encoding if layout else None

    def _by_rule(self, layer: str) -> Layout | None:
        return next((layout for matcher, layout in self.rules if _matches(matcher, layer)), None)


def _matches(matcher: Matcher, layer: str) -> bool:
    # A multimodal checkpoint's config names the layers with the prefix that they have in its files.
    spellings = [layer, f"language_model.{layer}", layer.replace("model.", "model.language_model.", 1)]
    return any(map(matcher, spellings))
