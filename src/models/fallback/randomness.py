"""Keeps transformers from drawing on torch's global random generators, which belong to the application."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_DRAWING = {
    "rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "bernoulli_", "exponential_",
    "normal_", "random_", "uniform_", "kaiming_uniform_", "rand_like", "randn_like",
}  # fmt: skip


class OwnRandomness(TorchFunctionMode):
    """Gives a private generator to each random function that this thread calls.

    Saving and restoring the global state instead would rewind what the application's other threads draw meanwhile.
    """

    def __init__(self) -> None:
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _DRAWING and kwargs.get("generator") is None:
            devices = [each.device for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
            device = torch.device(kwargs.get("device") or (devices[0] if devices else torch.get_default_device()))
            if device.type != "meta":
                if device not in self._generators:
                    self._generators[device] = torch.Generator(device).manual_seed(0)
                kwargs = kwargs | {"generator": self._generators[device]}
        return func(*args, **kwargs)
