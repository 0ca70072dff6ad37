"""This module tracks which keys of a GGUF header have been read, and refuses those left over that matter.

The format's own reader is llama.cpp, and nobody edits a GGUF file. So a key that llama.cpp doesn't read for an
architecture is harmless, unless another reader is known to compute with it.
"""

import re
from collections.abc import Mapping
from typing import Any

from ...errors import ModelError
from ..config import ModelConfig

# In these tables, "*." stands for the architecture's name.
# These keys change the text of a supported architecture, and are only implemented where headrace reads them.
_MATTERS = re.compile(
    r"""
      \*\.(attention\.causal|expert_(group_)?(used_)?count|realtime_delay_tokens|classifier_free_guidance)
    | \*\.rope\.scaling(?!\.finetuned).*   # Ollama has more of these than llama.cpp
    | \*\.ssm\.v_head_reordered   # only Ollama reads it
    | prism\.hadamard\..*   # the weights are stored rotated
    | tokenizer\.ggml\.(dna_auto_tags|normalizer\..*)
    """,
    re.VERBOSE,
)
# The values with which such a key changes nothing.
_OFF: dict[str, tuple[Any, ...]] = {
    "*.attention.causal": (True,),
    "*.expert_count": (0,),
    "*.expert_group_count": (0, 1),
    "*.expert_group_used_count": (0, 1),
    "*.expert_used_count": (0,),
    "*.rope.scaling.attn_factor": (1,),
    "*.rope.scaling.extrapolation_factor": (1,),
    "*.rope.scaling.yarn_ext_factor": (1,),
    "*.ssm.v_head_reordered": (True,),
}
# Ollama's converter has its own names for these keys.
_SYNONYMS = {
    "*.rope.freq_base": "*.rope.global.freq_base",
    "*.rope.freq_base_swa": "*.rope.local.freq_base",
    "*.rope.scaling.yarn_beta_fast": "*.rope.scaling.beta_fast",
    "*.rope.scaling.yarn_beta_slow": "*.rope.scaling.beta_slow",
}


class Metadata(ModelConfig):
    """A name that starts with "*." is looked up under the architecture's name."""

    def __init__(self, model: str, fields: Mapping[str, Any], file: str) -> None:
        super().__init__(model, fields, file)
        self._prefix = f"{fields.get('general.architecture')}."
        self._asked: set[str] = set()

    def _key(self, name: str) -> str:
        key = self._prefix + name[2:] if name.startswith("*.") else name
        if key not in self.fields and name in _SYNONYMS and (other := self._key(_SYNONYMS[name])) in self.fields:
            return other
        return key

    def get(self, name: str, default: Any = None) -> Any:
        self._asked.add(self._key(name))
        return self.fields.get(self._key(name), default)

    def peek(self, name: str) -> Any:
        """Returns a value without counting it as read."""
        return self.fields.get(self._key(name))

    def was_read(self, name: str) -> bool:
        return self._key(name) in self._asked

    def error(self, name: str, problem: str) -> ModelError:
        return super().error(self._key(name), problem)

    def typed(self, name: str, kind: type, default: Any = None) -> Any:
        value = self.get(name, default)
        if value is not None and type(value) is not kind:
            raise self.error(name, f"it must be of the type {kind.__name__}")
        return value

    def array(self, name: str, *kinds: type) -> list[Any]:
        values: list[Any] = self.typed(name, list, [])
        if values and type(values[0]) not in kinds:  # all of a GGUF array's entries have one type
            raise self.error(name, f"its entries must be of the type {kinds[0].__name__}")
        return values

    def refuse_other_keys(self, of_tokenizer: bool) -> None:
        """The tokenizer's keys are checked apart, since `tokenizer=` can take their place."""
        for key in sorted(self.fields.keys() - self._asked):
            name = f"*.{key.removeprefix(self._prefix)}" if key.startswith(self._prefix) else key
            is_set = name in _OFF or self.fields[key]
            if is_set and name.startswith("tokenizer.") == of_tokenizer and _MATTERS.fullmatch(name):
                self.expect(key, *_OFF.get(name, ()))
