"""Helpers for testing an application without a model."""

from .sdk.testing.scripted import Reply, ScriptedEngine, scripted_engine

__all__ = ["Reply", "ScriptedEngine", "scripted_engine"]
