"""The final hidden states of a prompt's tokens."""

import numpy
from numpy.typing import NDArray

from ...kernels.step import Draws, Sampled


class PromptStates:
    """Collects the states of the last token, or of all. Like logits, each goes by the position that it predicts."""

    def __init__(self, prompt_length: int, of_all: bool) -> None:
        self._wanted = range(1 if of_all else prompt_length, prompt_length + 1)
        self._of_all = of_all
        self._rows: list[NDArray[numpy.float32]] = []

    def _wants(self, position: int) -> bool:
        return position in self._wanted[len(self._rows) :]

    def ask(self, draws: Draws, position: int) -> None:
        """Call this before the position's draw is added."""
        if self._wants(position):
            draws.wanted_states.append(len(draws))

    def take(self, position: int, sampled: Sampled, row: int) -> None:
        if self._wants(position):
            self._rows.append(sampled.states[row])

    def result(self) -> NDArray[numpy.float32] | None:
        if len(self._rows) < len(self._wanted):
            return None
        return numpy.stack(self._rows) if self._of_all else self._rows[0].copy()
