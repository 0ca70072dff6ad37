"""The parts of an engine that has loaded, and what they are connected to."""

import queue
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from ...memory_plan import MemoryPlan
from ..jobs.protocol import Finished
from ..requests.admission import OpenRequests
from ..requests.ticket import Ticket
from ..weights.adapters import AdapterTable
from .loop import Command, Message, StepLoop

if TYPE_CHECKING:
    from ...models.tokenizers.tokenizer import Tokenizer
    from ..prompts.preparer import Preparer
    from ..weights.store import WeightStore
    from .maintenance import Maintenance


class Wiring(NamedTuple):
    """The parts of the service that the loaded engine is connected to."""

    requests: OpenRequests
    adapters: AdapterTable
    inbox: "queue.SimpleQueue[Message]"
    validate: Callable[[Ticket[Any], Finished], None]
    checkpoint: Callable[[], None]  # it raises if the caller has given up

    def wake(self) -> None:
        """Makes the step loop take a turn."""
        self.inbox.put(Command(lambda: None))


@dataclass(frozen=True)
class ModelInfo:
    """What is known of the model once it has loaded. Nothing here is read from its files again."""

    model_type: str
    revision: str | None  # of a model from the hub
    is_gguf: bool
    config: dict[str, Any]
    generation_config: dict[str, Any]
    image_settings: dict[str, Any] | None  # what the processor's files state, if there is a vision encoder
    tokenizer: "Tokenizer"
    vocabulary: int
    is_encoder: bool
    pooling_task: str | None  # "embed" or "rerank"
    pooled_width: int


@dataclass(frozen=True)
class Loaded:
    info: ModelInfo
    preparer: "Preparer"
    weights: "WeightStore"
    loop: StepLoop
    maintenance: "Maintenance"

    @property
    def plan(self) -> MemoryPlan:
        return self.maintenance.plan
