"""Trains a model to write digits with REINFORCE, alternating sampling, a training step and `update_weights`."""

import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from headrace import Engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = int(sys.argv[1]) if len(sys.argv) > 1 else 8
PROMPT = "The answer is"


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


policy: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-4)
with Engine(MODEL) as engine:
    for number in range(ROUNDS):
        replies = engine.sample(PROMPT, 24, max_tokens=6, ignore_eos=True, temperature=1, seed=number)
        rewards = torch.tensor([reward(reply.text) for reply in replies])
        print(f"Round {number}: mean reward {rewards.mean():.2f}", flush=True)

        ids = torch.tensor([reply.prompt_token_ids + reply.token_ids for reply in replies])
        logits = policy(ids[:, :-1], logits_to_keep=6).logits
        logprobs = logits.log_softmax(-1).gather(-1, ids[:, -6:, None]).sum((1, 2))
        loss = -((rewards - rewards.mean()) * logprobs).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        engine.update_weights(policy.state_dict().items())
