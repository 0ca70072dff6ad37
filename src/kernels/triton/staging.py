"""Host buffers for a step's inputs and results, which the device copies without a sync."""

from typing import Any

import torch
from torch import Tensor

from ..memory import host_buffer, view_of


class Staging:
    """A host buffer of int32 words. `view` waits until the device has finished its last copy."""

    def __init__(self, device: torch.device, words: int) -> None:
        self._device = device
        self._event: Any = None if device.type == "cpu" else torch.get_device_module(device).Event()
        self._allocate(words)

    def _allocate(self, words: int) -> None:
        self.tensor = host_buffer(4 * words, pinned=self._device.type != "cpu").view(torch.int32)
        self._view = view_of(self.tensor)

    def view(self, words: int = 0) -> memoryview:
        if self._event and not self._event.query():
            self._event.synchronize()
        if words > len(self._view):
            self._allocate(2 * words)
        return self._view

    def upload(self, to: Tensor, words: int) -> None:
        self._copy(to[:words], self.tensor[:words])

    def download(self, source: Tensor) -> None:
        self._copy(self.tensor[: source.numel()], source.flatten())

    def _copy(self, to: Tensor, source: Tensor) -> None:
        to.copy_(source, non_blocking=True)
        if self._event:
            self._event.record()
