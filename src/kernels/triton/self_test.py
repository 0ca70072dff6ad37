"""Decides which risky features a GPU may use, by comparing each with its plain form the first time it is needed."""

import logging
from collections.abc import Callable
from json import JSONDecodeError
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from ...errors import is_out_of_memory
from ..backend import KernelError
from ..driver import DriverError
from ..findings import Finding
from .remembered import Remembered, forget
from .tiles import Target

Feature: TypeAlias = Literal[
    "tall tiles", "graphs", "dependent launch", "inline assembly", "tuned tiles", "pinned reads"
]
FEATURES: tuple[Feature, ...] = get_args(Feature)
_SUBJECT = "self-test"
logger = logging.getLogger("headrace")
_warned: set[tuple[Path, Feature]] = set()  # so that loading a draft model or waking does not repeat a warning


def bit_identical(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))


def forget_results() -> None:
    """Deletes the stored results, so that the next start runs the self-test again."""
    forget(_SUBJECT)


class SelfTest:
    def __init__(self, target: Target, device: torch.device) -> None:
        self._card = target.name
        self._device = device
        self._remembered = Remembered(_SUBJECT, target, device)
        self._findings = {each: Finding(each, "skipped", "not used by this model on this card") for each in FEATURES}

    @property
    def findings(self) -> list[Finding]:
        return list(self._findings.values())

    def knows(self, feature: Feature, case: str) -> bool:
        return f"{feature} {case}" in self._remembered.entries

    def passes(self, feature: Feature, agrees: Callable[[], bool], case: str = "") -> bool:
        """`agrees` says whether the feature is bit-identical to its plain form. Each `case` has its own result."""
        key = f"{feature} {case}"
        fault = self._remembered.entries[key] if self.knows(feature, case) else self._try(key, agrees)
        if fault:
            self.turn_off(feature, fault)
        elif self._findings[feature].status == "skipped":
            self._findings[feature] = Finding(feature, "passed", "bit-identical to the plain form")
        return not fault

    def _try(self, key: str, agrees: Callable[[], bool]) -> str:
        """Returns the fault, or an empty string if there is none."""
        try:
            fault, will_recur = "" if agrees() else "the result differed from the plain form's", True
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            fault = str(error)
            cause = error.__cause__ if isinstance(error, KernelError) else error
            # The last two come from Triton's cache folder, and say nothing of the card.
            will_recur = not isinstance(cause, DriverError | OSError | JSONDecodeError)
        if will_recur:
            self._remembered.add(key, fault)
        # After some faults the device fails every call. Then this start ends here, and the next avoids the feature.
        torch.get_device_module(self._device).current_stream().synchronize()
        return fault

    def turn_off(self, feature: Feature, fault: str) -> None:
        if self._findings[feature].status != "failed":
            self._findings[feature] = Finding(feature, "failed", f"turned off, since {fault}")
        if (self._remembered.file, feature) not in _warned:
            _warned.add((self._remembered.file, feature))
            logger.warning(
                "The self-test turned off %s on %s, since %s. The engine goes on, and may be slower.",
                feature, self._card, fault,
            )  # fmt: skip
