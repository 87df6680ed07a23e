"""The engine: `LLM`, and under it the scheduler, the step, sampling and speculation."""

from kvfold.engine.results import Chunk, Completion

__all__ = ["Chunk", "Completion"]
