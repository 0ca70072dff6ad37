"""The sizes that both ways of running a model through transformers have in common."""

from ...kernels.backend import BackendSpec, Numerics
from ...kernels.ops import Buffer
from ...kernels.recording import Recording
from ...kernels.rowmajor import page_bytes
from ...kernels.storage import Pages
from ...kernels.weights import Matrix
from .outline import Outline


class TransformersSpec(BackendSpec):
    """transformers runs the layers, so the recording has no ops and only describes the logits."""

    def __init__(self, outline: Outline, numerics: Numerics) -> None:
        self.outline = outline
        super().__init__(Recording(Buffer(outline.vocabulary, fp32=True, per_logit_row=True)), numerics)

    def weights_bytes(self) -> int:
        return self.outline.parameters * self.numerics.dtype.itemsize

    def matrix_bytes(self, matrix: Matrix) -> int:
        raise NotImplementedError("the recording has no matrices")

    def page_bytes(self, pages: Pages) -> int:
        return page_bytes(pages, self.numerics)
