"""A model's config.json, read without transformers."""

import math
from collections.abc import Mapping
from typing import Any

from ..errors import ModelError

_LARGEST = {"num_hidden_layers": 4096, "n_layer": 4096, "num_experts": 4096, "num_local_experts": 4096}


class ModelConfig:
    """Fields by name, with errors that name the field."""

    def __init__(self, model: str, fields: Mapping[str, Any]) -> None:
        self.model = model
        self.fields = dict(fields)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.fields.get(name)
        return default if value is None else value

    def count(self, name: str, default: int | None = None) -> int:
        value, largest = self.get(name, default), _LARGEST.get(name, 2**31 - 1)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not (1 <= value <= largest or value == default == 0):
            raise self.error(name, f"it must be a whole number from 1 to {largest:,}")
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.error(name, "it must be a number, and not negative")
        return float(value)

    def section(self, name: str) -> "ModelConfig":
        if not isinstance(self.get(name, {}), dict):
            raise self.error(name, "it must be an object")
        return ModelConfig(self.model, self.get(name, {}))

    def expect(self, name: str, *implemented: Any) -> None:
        """Refuses a value that would change the arithmetic."""
        if self.get(name) is not None and self.get(name) not in implemented:
            choices = " or ".join(map(repr, implemented))
            raise self.error(name, "headrace implements " + (f"only {choices}" if choices else "no such setting"))

    def error(self, name: str, problem: str) -> ModelError:
        found = f"has {name}={str(self.fields[name])[:200]}" if name in self.fields else f"lacks {name}"
        return ModelError(f"config.json of {self.model} {found}, and {problem}.")
