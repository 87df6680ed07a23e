"""The HTTP APIs. Each turns its request into a `service.Job`, and the job's events into its response."""

from kvfold.server.apis.base import ApiRequest
from kvfold.server.apis.chat import ChatRequest
from kvfold.server.apis.completions import CompletionRequest
from kvfold.server.apis.encoding import (
    CohereRerankRequest,
    EmbeddingsRequest,
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    RerankRequest,
)
from kvfold.server.apis.messages import CountRequest, MessagesRequest
from kvfold.server.apis.ollama import OllamaChatRequest, OllamaGenerateRequest
from kvfold.server.apis.page import PageRequest
from kvfold.server.apis.responses import ResponsesRequest

ROUTES: dict[str, type[ApiRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": CountRequest,
    "/v1/embeddings": EmbeddingsRequest,
    "/v1/rerank": RerankRequest,
    "/v2/rerank": CohereRerankRequest,
    "/rerank": RerankRequest,
    "/api/chat": OllamaChatRequest,
    "/api/generate": OllamaGenerateRequest,
    "/api/embed": OllamaEmbedRequest,
    "/api/embeddings": OllamaEmbeddingsRequest,
}
ALL_ROUTES = ROUTES | {"/page/chat": PageRequest}  # with the one that is not public
