"""This module reads a model's config.json without transformers."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ModelError

_LARGEST = dict.fromkeys(["num_hidden_layers", "n_layer", "num_experts", "num_local_experts"], 4096)

# Tools add such fields to a config to say how it was made. No reader of the format computes with them.
_PROVENANCE = re.compile(
    r"""
      (_|(unsloth|axolotl|llamafactory|swift|mergekit|calib|calibration|train|training)_).*
    | .*(_version|_commit|_hash) | (model_)?name_or_path
    | model_(name|type) | base_model | author | comments? | created_(at|by) | description | license | notes?
    """,
    re.VERBOSE,
)


class Unimplemented(ModelError):
    """A valid config asks for a computation that our kernels don't implement."""


class ModelConfig:
    """A config gives validated access to its fields, with errors that name the field and the file."""

    def __init__(self, model: str, fields: Mapping[str, Any], file: str = "config.json") -> None:
        self.model = model
        self.file = file
        self.fields = dict(fields)
        self._read: set[str] = set()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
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
        return ModelConfig(self.model, self.get(name, {}), self.file)

    def expect(self, name: str, *implemented: Any) -> None:
        """Raises Unimplemented if the field is set to anything but one of the `implemented` values."""
        if self.get(name) is not None and self.get(name) not in implemented:
            choices = " or ".join(map(repr, implemented))
            raise self.unimplemented(name, f"only {choices}" if choices else "no such setting")

    def refuse_unread(self, harmless: str = "") -> None:
        """Raises Unimplemented for a field that nothing has read, unless it is one of the words of `harmless`.

        Tools write out every option that they have, so a field that is null, false or empty counts as switched off.
        """
        for name in sorted(self.fields.keys() - self._read - set(harmless.split())):
            if self.fields[name] and not _PROVENANCE.fullmatch(name):
                raise self.unimplemented(name, "no such setting. If the model's output doesn't depend on it, remove it")

    def at_most(self, name: str, size: int, largest: int) -> int:
        """Returns `size`, which derives from the field `name`, or raises Unimplemented if it exceeds `largest`."""
        if size > largest:
            raise self.unimplemented(name, f"sizes of up to {largest}")
        return size

    def by_layer(self, name: str, layers: int, default: Callable[[int], Any], *allowed: Any) -> list[Any]:
        values = self.get(name, [default(layer) for layer in range(layers)])
        if not isinstance(values, list) or len(values) < layers:
            raise self.error(name, f"it must have an entry for each of the {layers} layers")
        if allowed and any(value not in allowed for value in values):
            raise self.unimplemented(name, f"only {' or '.join(map(str, allowed))} for a layer")
        return values[:layers]

    def unimplemented(self, name: str, implemented: str) -> Unimplemented:
        return Unimplemented(str(self.error(name, f"headrace implements {implemented}")))

    def error(self, name: str, problem: str) -> ModelError:
        found = f"has {name}={str(self.fields[name])[:200]}" if name in self.fields else f"lacks {name}"
        return ModelError(f"{self.file} of {self.model} {found}, and {problem}.")
