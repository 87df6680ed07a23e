"""Embeddings, as OpenAI and Ollama serve them, and reranking, as Cohere and Jina do."""

import base64
import math
import struct
import time
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from kvfold.chat.request import Json
from kvfold.server import limits
from kvfold.server.apis.base import Answer, ApiRequest
from kvfold.server.json_text import Encoded
from kvfold.server.options import ServerOptions, duration
from kvfold.server.service import Accepted, Delta, Encoding, Job


def _inputs(given: Any) -> Any:
    if isinstance(given, list) and any(isinstance(each, int | list) for each in given):
        raise ValueError(
            "token ids are from the client's tokenizer, and mean other words to this model: send text "
            "(in LangChain, set check_embedding_ctx_length=False)"
        )
    return [given] if isinstance(given, str) else given


def _text_of(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


Inputs = Annotated[list[str], Field(max_length=limits.MAX_TEXTS, fail_fast=True), BeforeValidator(_inputs)]
KeepAlive = Annotated[float | None, BeforeValidator(duration)]


class VectorsAnswer(Answer):
    def __init__(self, accepted: Accepted, write: Callable[[Accepted, list[bytes]], Json]) -> None:
        super().__init__(accepted)
        self._accepted, self._write, self._vectors = accepted, write, list[bytes]()

    def keep(self, delta: Delta) -> None:
        self._vectors.append(delta.vector)

    def whole(self) -> Json:
        return self._write(self._accepted, self._vectors)


class EmbeddingsRequest(ApiRequest):
    input: Annotated[Inputs, Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = False

    def job(self, server: ServerOptions) -> Job:
        encoding = Encoding(prompt_name=self.prompt_name, dimensions=self.dimensions, normalize=True)
        return Job(self.input, {}, False, truncate=self.truncate, encoding=encoding)

    def answer(self, accepted: Accepted) -> Answer:
        return VectorsAnswer(accepted, self._write)

    def _write(self, accepted: Accepted, vectors: list[bytes]) -> Json:
        written = (
            base64.b64encode(each).decode() if self.encoding_format == "base64" else _numbers(each) for each in vectors
        )
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
        return {"object": "list", "model": accepted.model, "data": data, "usage": _usage(accepted)}


class RerankRequest(ApiRequest):
    query: str
    documents: list[Annotated[str, BeforeValidator(_text_of)]] = Field(
        min_length=1, max_length=limits.MAX_TEXTS, fail_fast=True
    )
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False
    truncate: bool = False

    def job(self, server: ServerOptions) -> Job:
        return Job(self.documents, {}, False, truncate=self.truncate, encoding=Encoding(query=self.query))

    def answer(self, accepted: Accepted) -> Answer:
        return VectorsAnswer(accepted, self._write)

    def _write(self, accepted: Accepted, vectors: list[bytes]) -> Json:
        logits = [struct.unpack("<f", vector)[0] for vector in vectors]
        results = [
            {"index": index, "relevance_score": (1 + math.tanh(logits[index] / 2)) / 2}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: self.top_n]
        ]
        return {"model": accepted.model, "results": results, "usage": _usage(accepted)}


class CohereRerankRequest(RerankRequest):
    truncate: bool = True


class OllamaEmbedRequest(ApiRequest):
    input: Annotated[Inputs, BeforeValidator(lambda given: [] if given == "" else given)] = Field([])
    dimensions: int | None = None
    prompt_name: str | None = None
    truncate: bool = True
    keep_alive: KeepAlive = None
    _received: float = PrivateAttr(default_factory=time.monotonic)

    def job(self, server: ServerOptions) -> Job:
        encoding = Encoding(prompt_name=self.prompt_name, dimensions=self.dimensions or None, normalize=True)
        return Job(self.input, {}, False, truncate=self.truncate, keep_alive=self.keep_alive, encoding=encoding)

    def answer(self, accepted: Accepted) -> Answer:
        loading = time.monotonic() - self._received

        def write(accepted: Accepted, vectors: list[bytes]) -> Json:
            seconds = {"total_duration": time.monotonic() - self._received, "load_duration": loading}
            fields = {"model": self.model or accepted.model, "embeddings": [*map(_numbers, vectors)]}
            return (
                fields
                | {name: round(each * 1e9) for name, each in seconds.items()}
                | {"prompt_eval_count": accepted.prompt_tokens}
            )

        return VectorsAnswer(accepted, write)


class OllamaEmbeddingsRequest(ApiRequest):
    prompt: str = ""
    keep_alive: KeepAlive = None

    def job(self, server: ServerOptions) -> Job:
        texts = [self.prompt] if self.prompt else []
        return Job(texts, {}, False, keep_alive=self.keep_alive, encoding=Encoding(normalize=False))

    def answer(self, accepted: Accepted) -> Answer:
        return VectorsAnswer(accepted, lambda _, vectors: {"embedding": _numbers(b"".join(vectors))})


def _numbers(vector: bytes) -> Encoded:
    """Nine digits give a float32 back exactly."""
    return Encoded(b"[%b]" % b",".join(b"%.9g" % number for number in struct.unpack(f"<{len(vector) // 4}f", vector)))


def _usage(accepted: Accepted) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), accepted.prompt_tokens)
