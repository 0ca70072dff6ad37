"""Tracks what a back end must give back, from the start of its load until it closes."""

import contextlib
from collections.abc import Callable

import torch

from . import streams


class Resources:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side_streams: list[streams.Stream] = []
        self._cleanup = contextlib.ExitStack()

    def on_close(self, release: Callable[[], object]) -> None:
        """Registers a callback. Callbacks run once the device is idle, the latest first."""
        self._cleanup.callback(release)

    def side_stream(self) -> streams.Stream | None:
        """Takes a stream for work that overlaps the steps, or returns None if the device has no streams."""
        if not streams.has_streams(self._device):
            return None
        self._side_streams.append(streams.take(self._device))
        return self._side_streams[-1]

    def wait_for_device(self) -> None:
        if streams.has_streams(self._device):
            for stream in (torch.get_device_module(self._device).current_stream(self._device), *self._side_streams):
                stream.synchronize()

    def close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a device that has failed stays failed
            self.wait_for_device()
        while self._side_streams:
            streams.give_back(self._side_streams.pop())
        self._cleanup.close()
