"""Random LoRA adapters as PEFT saves them, and PEFT as the oracle for them."""

import json

import peft
import torch
import transformers

from tests.checkpoints import model_class, picked


def base_model(folder):
    maker = model_class(transformers.AutoConfig.from_pretrained(folder))
    return maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def random_adapter(base, seed=0, **settings):
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **settings}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = peft.get_peft_model(base_model(base), peft.LoraConfig(**settings))
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.15)
    return model


def save_adapter(base, folder, seed=0, **settings):
    random_adapter(base, seed, **settings).save_pretrained(folder, save_embedding_layers=False)
    return folder


def edited(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return folder


def error_against_peft(base, adapter, completion):
    ids = completion.prompt_token_ids + completion.token_ids
    with torch.no_grad():
        model = peft.PeftModel.from_pretrained(base_model(base), adapter).eval()
        table = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)
    ours = torch.tensor(completion.prompt_logprobs[1:] + completion.logprobs)
    return float((picked(table, ids) - ours).abs().max())
