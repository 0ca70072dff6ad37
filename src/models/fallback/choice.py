"""Chooses between the two ways to run a model through transformers."""

import weakref

from ...kernels.backend import Backend, Numerics
from ..source import ModelSource
from .batched import BatchedBackend
from .last_resort import LastResortBackend
from .miniature import Verdict, judge
from .outline import Outline

_verdicts: "weakref.WeakKeyDictionary[ModelSource, Verdict]" = weakref.WeakKeyDictionary()


def make_backend(source: ModelSource, numerics: Numerics, trust_remote_code: bool) -> Backend:
    outline = Outline(source, trust_remote_code)
    if source not in _verdicts:
        _verdicts[source] = judge(outline)
    obstacle, slides = _verdicts[source]
    return LastResortBackend(outline, numerics, obstacle) if obstacle else BatchedBackend(outline, numerics, slides)
