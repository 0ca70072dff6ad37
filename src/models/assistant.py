"""A Gemma 4 assistant is a draft head that is published as a checkpoint of its own."""

from typing import NamedTuple

from ..errors import InvalidConfig, ModelError
from .architectures import FAMILIES
from .architectures.gemma4 import ASSISTANT
from .builder import Builder
from .checkpoints.formats import Formats
from .checkpoints.matrices import Matrices
from .config import ModelConfig

TEXT_TYPES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}


class Assistant(NamedTuple):
    config: ModelConfig

    @classmethod
    def of(cls, config: ModelConfig) -> "Assistant":
        fields = config.fields | config.section("text_config").fields | {"hidden_size_per_layer_input": 0}
        return cls(ModelConfig(config.model, FAMILIES[TEXT_TYPES[config.get("model_type")]].complete(fields)))

    def record(self, model: Builder) -> None:
        """Adds the assistant to a model that has been recorded."""
        if not (model.record_assistant and model.recording.logits):
            raise ModelError(f"{self.config.model} is an assistant for Gemma 4, and {model.config.model} is not that.")
        if model.shard.ranks > 1:
            raise InvalidConfig("An assistant reads the whole KV cache, so it can't be used with tensor_parallel.")
        tensors = {name: tensor for name, tensor in model.tensors.all.items() if name.startswith(f"{ASSISTANT}.")}
        matrices = Matrices(Formats(self.config, tensors), model.matrices.dtype, model.matrices.bits)
        model.record_assistant(assistant := Builder(self.config, matrices, model.shard, model.context))
        model.tensors.used |= assistant.tensors.used
