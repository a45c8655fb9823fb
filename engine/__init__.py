"""Saltgate's inference engine. `LLM` and `SamplingParams` are its public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from engine.errors import InvalidRequestError, ModelError
from engine.sampling.params import SamplingParams

if TYPE_CHECKING:
    from engine.llm import LLM

__all__ = ["LLM", "InvalidRequestError", "ModelError", "SamplingParams"]


def __getattr__(name: str) -> object:
    # HTTP workers import this package for its text and message types, and must not load torch.
    if name == "LLM":
        return import_module("engine.llm").LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
