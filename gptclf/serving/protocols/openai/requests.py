"""The shapes of OpenAI's requests, with the parameters that vLLM adds to them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from gptclf.records import ONE_OR_MANY
from gptclf.serving.protocols import Body, Content, ModelName, TokenIds

MAX_CHOICES = 32  # a request's prompts times `n`
MAX_TOP_LOGPROBS = 20

Name = Annotated[str, Field(max_length=256)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
JsonObject = dict[str, Any]
LogitBias = dict[
    Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
]


class StreamOptions(Body):
    IGNORED = ("include_obfuscation",)

    include_usage: bool = False


class JsonSchema(Body):
    """The schema is always enforced. It is not shown to the model, and nor is its description."""

    IGNORED = ("name", "description", "strict")

    content: JsonObject = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    value: JsonObject | None = None  # where huggingface_hub puts the schema of a `json_object`

    @model_validator(mode="after")
    def _has_the_keys_of_its_type(self) -> Self:
        if (self.json_schema is None) == (self.type == "json_schema"):
            raise ValueError(
                "the type json_schema needs the key json_schema, and no other takes it"
            )
        if self.value is not None and self.type != "json_object":
            raise ValueError("only the type json_object takes a value")
        return self

    def required_schema(self) -> JsonObject | None:
        if self.type == "json_object":
            return self.value or {"type": "object"}
        return self.json_schema.content if self.json_schema else None


class GenerationRequest(Body):
    IGNORED = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")

    model: ModelName | None = None
    n: int = Field(default=1, gt=0, le=MAX_CHOICES)
    temperature: float = Field(default=0, ge=0, le=2)
    top_k: int = Field(default=0, ge=-1)
    top_p: float = Field(default=1, ge=0, le=1)
    min_p: float = Field(default=0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1, ge=0.01, le=100)
    logit_bias: LogitBias = Field(default_factory=dict, max_length=1024)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16), ONE_OR_MANY
    ] = Field(default_factory=list)
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = Field(default="", max_length=1024)


class CompletionRequest(GenerationRequest):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {"best_of": [1], "suffix": [""]}

    prompt: (
        str
        | Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]
        | TokenIds
        | Annotated[list[TokenIds], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]
    )
    max_tokens: int = Field(default=16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)

    def prompts(self) -> list[str | list[int]]:
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else list(prompt)


class Function(Body):
    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class NamedFunction(Body):
    name: ToolName


class NamedTool(Body):
    type: Literal["function"]
    function: NamedFunction


class CalledFunction(Body):
    IGNORED = ("parsed_arguments",)  # clients add this to a reply that they send back

    name: Name
    arguments: str | JsonObject = ""


class ToolCall(Body):
    IGNORED = ("index",)

    id: Name
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {"annotations": [[]]}
    IGNORED = ("parsed", "provider_specific_fields")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: Name | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list, fail_fast=True)
    tool_call_id: Name | None = None

    @model_validator(mode="after")
    def _has_the_keys_of_its_role(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages have tool_calls")
        if (self.tool_call_id is None) == (self.role == "tool"):
            raise ValueError("a tool's message needs a tool_call_id, and no other takes one")
        return self


class ChatRequest(GenerationRequest):
    NEUTRAL: ClassVar[dict[str, Sequence[object]]] = {"modalities": [["text"]], "store": [False]}

    messages: list[Message] = Field(min_length=1, max_length=1024, fail_fast=True)
    max_tokens: int | None = Field(default=None, gt=0)
    max_completion_tokens: int | None = Field(default=None, gt=0)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field(default_factory=list, max_length=128, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def callable_functions(self) -> list[Function]:
        """List the functions that `tool_choice` lets the model call."""
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            return [one for one in functions if one.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else functions

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.forces_call and not self.callable_functions():
            raise ValueError("tool_choice asks for a function that is not among the tools")
        if len({tool.function.name for tool in self.tools}) < len(self.tools):
            raise ValueError("two tools have the same name")
        return self
