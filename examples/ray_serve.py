"""Runs an engine in each replica of a Ray Serve deployment."""

import sys
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve

from headrace import AsyncEngine

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"


class Chat:
    def __init__(self, model: str) -> None:
        self.engine = AsyncEngine(model)

    async def reconfigure(self, _: object) -> None:
        """Serve awaits this before the first request, when the deployment has a user_config."""
        if self.engine.state == "new":
            await self.engine.start()

    async def __call__(self, question: str) -> AsyncIterator[str]:
        async with self.engine.stream([{"role": "user", "content": question}], max_tokens=24) as stream:
            async for token in stream:
                yield token.text

    def check_health(self) -> None:
        if self.engine.state in ("closed", "failed"):
            raise RuntimeError(f"the engine is {self.engine.state}")  # Serve then replaces the replica


ray.init(include_dashboard=False)
serve.start(proxy_location="Disabled")  # this example calls through a handle, not over HTTP
# Serve's default of five concurrent requests would leave the batch nearly empty.
deployment = serve.deployment(num_replicas=1, max_ongoing_requests=256, user_config={})(Chat)
chat: Any = serve.run(deployment.bind(MODEL), route_prefix=None).options(stream=True)
questions = [f"Question {n}: name a river." for n in range(4)]
for question, pieces in zip(questions, [chat.remote(question) for question in questions]):
    print(question, repr("".join(pieces)))
serve.shutdown()
