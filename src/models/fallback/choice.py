"""Chooses between the two ways to run a model through transformers."""

import weakref

from ...kernels.backend import BackendSpec, Numerics
from ..source import ModelSource
from .batched import BatchedSpec
from .last_resort import LastResortSpec
from .miniature import Verdict, judge
from .outline import Outline
from .randomness import OwnRandomness

_verdicts: "weakref.WeakKeyDictionary[ModelSource, Verdict]" = weakref.WeakKeyDictionary()


def make_spec(source: ModelSource, numerics: Numerics, trust_remote_code: bool) -> BackendSpec:
    outline = Outline(source, trust_remote_code)
    if source not in _verdicts:
        with OwnRandomness():
            _verdicts[source] = judge(outline)
    obstacle, slides = _verdicts[source]
    return LastResortSpec(outline, numerics, obstacle) if obstacle else BatchedSpec(outline, numerics, slides)
