"""The parts of the upstream's JSON that are read. Servers differ in what they leave out."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator

Count = Annotated[int, Field(ge=0, lt=2**31)]


class Reply(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class LlamaMeta(Reply):
    n_vocab: Count = 0
    n_embd: Count = 0
    n_ctx: Count = 0


class ListedModel(Reply):
    id: str
    owned_by: str = ""
    root: str = ""  # where vLLM loaded it from
    aliases: list[str] = []
    max_model_len: Count = 0
    context_length: Count = 0
    meta: LlamaMeta = Field(default_factory=LlamaMeta)


class ModelList(BaseModel):
    data: list[ListedModel] | None  # Ollama's is null while it has no model


class LlamaSettings(Reply):
    n_ctx: Count = 0
    params: dict[str, Any] = {}


class LlamaProps(Reply):
    default_generation_settings: LlamaSettings = Field(default_factory=LlamaSettings)
    total_slots: Count = 0
    chat_template: str = ""
    chat_template_caps: dict[str, Any] = {}
    modalities: dict[str, Any] = {}


class LlamaPrompt(Reply):
    prompt: str


class SglangModel(Reply):
    is_generation: bool
    has_image_understanding: bool = True  # old releases do not tell


class OllamaModel(Reply):
    capabilities: list[str] = []  # old releases tell none


class UsageDetails(Reply):
    cached_tokens: Count = 0
    reasoning_tokens: Count = 0


class Usage(Reply):
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    reasoning_tokens: Count = 0  # where SGLang has it
    prompt_tokens_details: UsageDetails | None = None
    completion_tokens_details: UsageDetails | None = None


class LlamaTimings(Reply):
    cache_n: Count = 0
    prompt_n: Count = 0  # prompt tokens that the cache did not hold
    predicted_n: Count = 0


class TokenScore(Reply):
    id: Count = 0
    token: str = ""
    utf8: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    logprob: float = float("-inf")  # which JSON turns into null
    top_logprobs: list["TokenScore"] = []


class Logprobs(Reply):
    content: list[TokenScore] = []
    # The older shape, of completions.
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []


class Function(Reply):
    name: str = ""
    arguments: str | dict[str, Any] = ""


class CallPiece(Reply):
    index: int | None = None
    id: str = ""
    function: Function = Field(default_factory=Function)


class Message(Reply):
    content: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[CallPiece] = []


class Choice(Reply):
    text: str = ""
    delta: Message | None = None
    message: Message | None = None  # from a server that does not stream
    logprobs: Logprobs | None = None
    finish_reason: str = ""
    stop_reason: str | int = ""  # the string or token that vLLM stopped at
    matched_stop: str | int = ""  # and SGLang


class Chunk(Reply):
    choices: list[Choice] = []
    # Counts that cannot be read must not fail an answer.
    usage: Annotated[Usage | Any, Field(union_mode="left_to_right")] = None
    timings: LlamaTimings | None = None
    error: Any = None
    error_code: Any = None  # FastChat's
    object: str = ""

    @property
    def is_error(self) -> bool:
        return bool(self.error or self.error_code or self.object == "error")


class Vector(Reply):
    index: int = 0
    embedding: list[Annotated[float, Field(allow_inf_nan=False)]]


class Vectors(Reply):
    data: list[Vector]
    usage: Usage = Field(default_factory=Usage)


class Ranked(Reply):
    index: int
    relevance_score: float = Field(allow_inf_nan=False)


class RankingUsage(Reply):
    prompt_tokens: int = 0
    total_tokens: int = 0


class Ranking(Reply):
    results: list[Ranked]
    usage: RankingUsage = Field(default_factory=RankingUsage)
