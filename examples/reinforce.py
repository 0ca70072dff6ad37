"""Teaches a model to answer in digits with GRPO and a LoRA. The adapter goes to the engine in memory."""

import sys
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from headrace import Completion, Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 8
PROMPTS = ["The answer is", "My favourite thing is", "We counted"]
GROUP, LENGTH, CLIP = 8, 6, 0.2


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def learn_from(group: list[Completion]) -> tuple[float, float]:
    """Adds a group's gradients. Returns its mean reward, and how far the engine's logprobs are from the trainer's."""
    rewards = torch.tensor([reward(reply.text) for reply in group])
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    ids = torch.tensor([reply.prompt_token_ids + reply.token_ids for reply in group])
    logits = policy(ids[:, :-1], logits_to_keep=LENGTH).logits
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, -LENGTH:, None])[..., 0]
    gaps = logprobs - torch.tensor([reply.logprobs for reply in group])
    ratios = gaps.exp()
    (-torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()).backward()
    return rewards.mean().item(), gaps.abs().max().item()


torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
policy: Any = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
optimizer = torch.optim.Adam([each for each in policy.parameters() if each.requires_grad], lr=1e-3)
sampling: dict[str, Any] = {"max_tokens": LENGTH, "ignore_eos": True, "temperature": 1, "logprobs": True}
with Engine(MODEL, dtype="float32") as engine:
    for number in range(ROUNDS):
        engine.load_adapter("policy", policy, replace=True)
        groups = [engine.sample(prompt, GROUP, adapter="policy", seed=number, **sampling) for prompt in PROMPTS]
        optimizer.zero_grad()
        rewards, gaps = zip(*map(learn_from, groups))
        optimizer.step()
        print(
            f"Round {number}: mean reward {sum(rewards) / len(rewards):.2f} logprobs within {max(gaps):.1e}", flush=True
        )
