"""POST /v1/completions and /v1/chat/completions, which only ever reach the untouched base."""

from gptclf.serving.protocols import Route
from gptclf.serving.protocols.openai.chat import chat
from gptclf.serving.protocols.openai.completions import complete
from gptclf.serving.protocols.openai.requests import ChatRequest, CompletionRequest
from gptclf.serving.protocols.openai.responses import GenerationResponse

ROUTES = (
    Route("/v1/completions", complete, CompletionRequest, GenerationResponse),
    Route("/v1/chat/completions", chat, ChatRequest, GenerationResponse),
)
