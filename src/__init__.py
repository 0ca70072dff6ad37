"""Continuous batching for language models, embedded in your async Python application."""

from .config import EngineConfig
from .errors import (
    ContextTooLong,
    EngineClosed,
    EngineOverloaded,
    HeadraceError,
    InsufficientMemory,
    InvalidConfig,
    InvalidRequest,
    ModelError,
    RequestFailed,
    RequestTimeout,
    TooManyErrors,
)
from .memory_plan import MemoryPlan
from .params import Prompt, Request, SamplingParams
from .results import BatchSummary, Completion, Ranked, Score, Stats, Timings, Token, ToolCall, ToolCallDelta, Usage
from .sdk.batch import merge
from .sdk.blocking import Engine
from .sdk.bulk import CompletionStream
from .sdk.engine import AsyncEngine, plan
from .sdk.integrations import anthropic_client, asgi_app, lm_eval_model, openai_client, prometheus_collector
from .sdk.integrations.ray_data import RayGenerator
from .sdk.stream import TokenStream
from .version import __version__ as __version__

__all__ = [
    "AsyncEngine",
    "BatchSummary",
    "Completion",
    "CompletionStream",
    "ContextTooLong",
    "Engine",
    "EngineClosed",
    "EngineConfig",
    "EngineOverloaded",
    "HeadraceError",
    "InsufficientMemory",
    "InvalidConfig",
    "InvalidRequest",
    "MemoryPlan",
    "ModelError",
    "Prompt",
    "Ranked",
    "RayGenerator",
    "Request",
    "RequestFailed",
    "RequestTimeout",
    "SamplingParams",
    "Score",
    "Stats",
    "Timings",
    "Token",
    "TokenStream",
    "TooManyErrors",
    "ToolCall",
    "ToolCallDelta",
    "Usage",
    "anthropic_client",
    "asgi_app",
    "lm_eval_model",
    "merge",
    "openai_client",
    "plan",
    "prometheus_collector",
]
