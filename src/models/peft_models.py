"""Copies the LoRA adapter of a model that is being trained with PEFT."""

import json
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..errors import ModelError
from .checkpoints.tensor_files import InMemory
from .checkpoints.tensors import StoredTensor
from .config import ModelConfig
from .lora import Lora, check_config

_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def copy_of_adapter(model: Any) -> Lora:
    """Takes a `PeftModel`, or a model of transformers' with `add_adapter`. The copy is of the active adapter."""
    import peft

    model = getattr(model, "module", model)  # DDP's
    active = model.active_adapters() if callable(model.active_adapters) else model.active_adapters
    if len(active) != 1:
        raise ModelError(f"The model has {len(active)} active adapters. Choose one with its set_adapter().")
    (name,) = active
    fields = json.loads(json.dumps(model.peft_config[name].to_dict(), default=list))  # as PEFT would save them
    config = ModelConfig(f"{name!r} in memory", fields, "The LoraConfig")
    check_config(config)
    state = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    adapter = Lora.of(config, {_WRAPPERS.sub("", key): _copy(key, tensor) for key, tensor in state.items()})
    # A trainer may have changed a layer's scale since it was configured.
    scales = {
        _WRAPPERS.sub("", layer).removeprefix("base_model.model."): module.scaling[name]
        for layer, module in model.named_modules()
        if isinstance(module, peft.tuners.lora.LoraLayer) and name in module.scaling
    }
    pairs = {bare: pair._replace(scale=scales.get(pair.name, pair.scale)) for bare, pair in adapter.pairs.items()}
    return replace(adapter, pairs=pairs)


def _copy(name: str, tensor: torch.Tensor) -> StoredTensor:
    if hasattr(tensor, "full_tensor") or tensor.is_meta or not tensor.numel():
        raise ModelError(f"The adapter's {name} is sharded or offloaded. Gather its parameters first.")
    copy = tensor.detach().to("cpu", copy=True)
    return StoredTensor(InMemory(), copy.dtype, tuple(copy.shape), load=partial(torch.Tensor.detach, copy))
