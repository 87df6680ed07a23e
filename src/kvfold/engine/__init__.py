"""The engine. A prompt goes from `llm` through `core` to the `loop`, whose step is `scheduler`, then `step`."""

from kvfold.engine.encoder import Encoder
from kvfold.engine.llm import LLM
from kvfold.engine.results import Chunk, Completion

__all__ = ["LLM", "Chunk", "Completion", "Encoder"]
