"""This module tracks which keys of a GGUF header have been read, and refuses those that are left over.

A key that nothing reads may change what llama.cpp computes. So it must be listed here as harmless, with the reason.
"""

import re
from collections.abc import Mapping
from typing import Any

from ...errors import ModelError
from ..config import ModelConfig

# In these tables, "*." stands for the architecture's name.
_HARMLESS = re.compile(
    r"""
      (general|quantize|imatrix|training|split)\..*   # these describe the file
    | \*\.(vocab_size|full_attention_interval|attention\.recurrent_layers)   # the tensors say the same
    | \*\.expert_feed_forward_length   # it is read wherever there are experts
    | \*\.(n_deepstack_layers|rope\.dimension_sections|rope\.section_order|(vision|audio|mm)\..*)   # not for text
    | \*\.attention\.layer_norm_epsilon   # these architectures have no LayerNorm
    | \*\.rope\.scaling\.finetuned   # llama.cpp only prints it
    | tokenizer\.ggml\.\w+_token_id   # no text is given the tokens of the other roles
    | tokenizer\.ggml\.(add_(sep|cls|mask|padding|unknown)_token|token_type_count)   # for encoders
    | tokenizer\.ggml\.clean_spaces   # decoding never removes spaces, for any checkpoint
    | tokenizer\.(chat_templates|chat_template\..*)   # only the default one and tool_use are ever selected
    | tokenizer\.huggingface\.json   # a copy of the vocabulary, which llama.cpp does not read either
    """,
    re.VERBOSE,
)
# The values with which a feature that the architecture lacks is off.
_OFF: dict[str, tuple[Any, ...]] = {
    "*.attention.causal": (True,),
    "*.attention.clamp_kqv": (0,),
    "*.attention.max_alibi_bias": (0,),
    "*.attention.shared_kv_layers": (0,),
    "*.attention.temperature_scale": (0,),
    "*.attn_logit_softcapping": (0,),
    "*.embedding_scale": (0, 1),
    "*.expert_count": (0,),
    "*.expert_gating_func": (1,),  # softmax
    "*.expert_group_count": (0, 1),
    "*.expert_group_used_count": (0, 1),
    "*.expert_shared_feed_forward_length": (0,),
    "*.expert_used_count": (0,),
    "*.expert_weights_norm": (True,),
    "*.expert_weights_scale": (0, 1),
    "*.final_logit_softcapping": (0,),
    "*.logit_scale": (0, 1),
    "*.residual_scale": (0, 1),
    "*.rope.scaling.attn_factor": (1,),
    "*.rope.scaling.yarn_ext_factor": (1,),
    "*.tensor_data_layout": ("Meta AI original pth",),
    "*.use_parallel_residual": (False,),
    "tokenizer.ggml.normalizer.lowercase": (False,),
    "tokenizer.ggml.normalizer.strip_accents": (False,),
    "tokenizer.ggml.remove_extra_whitespaces": (False,),
}


class Metadata(ModelConfig):
    """A name that starts with "*." is looked up under the architecture's name."""

    def __init__(self, model: str, fields: Mapping[str, Any], file: str) -> None:
        super().__init__(model, fields, file)
        self._prefix = f"{fields.get('general.architecture')}."
        self._asked: set[str] = set()

    def _key(self, name: str) -> str:
        return self._prefix + name[2:] if name.startswith("*.") else name

    def get(self, name: str, default: Any = None) -> Any:
        self._asked.add(self._key(name))
        return self.fields.get(self._key(name), default)

    def peek(self, name: str) -> Any:
        """Returns a value without counting it as read."""
        return self.fields.get(self._key(name))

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
        for key, value in self.fields.items():
            name = f"*.{key.removeprefix(self._prefix)}" if key.startswith(self._prefix) else key
            if key in self._asked or name.startswith("tokenizer.") != of_tokenizer or _HARMLESS.fullmatch(name):
                continue
            # Publishers sign their files with texts under names of their own.
            if not (isinstance(value, str) and not name.startswith(("*.", "tokenizer."))):
                self.expect(key, *_OFF.get(name, ()))
