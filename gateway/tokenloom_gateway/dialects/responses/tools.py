"""The kinds of tool that a request may list, and the plain functions that the model is shown."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Discriminator, Field, Tag

from tokenloom import ChatOptions
from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid, quoted
from tokenloom_gateway.dialects.common.requests.fields import FIRST_ERROR, Json, present
from tokenloom_gateway.dialects.openai.chats import Function, FunctionName
from tokenloom_gateway.dialects.responses.custom_input import ARGUMENT

Mode = Literal["auto", "none", "required"]

# Each tool of a namespace repeats the namespace's name, and a worker takes no longer name.
_NamespaceName = Annotated[str, Field(max_length=128)]
_OWN_TYPES = {"function": "FlatFunctionTool", "custom": "FreeformTool", "namespace": "ToolGroup"}
_MAX_TOOLS = 1024  # before tool_choice narrows them to the 256 that a worker takes
_CHOICE_TYPES = ("function", "custom", "allowed_tools", None)
_NOT_RUN = "and only function and custom tools are supported"


class FlatFunctionTool(Function):
    type: Literal["function"]

    def function(self) -> Json:
        return {name: getattr(self, name) for name in Function.model_fields}


class InputFormat(BaseModel):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class FreeformTool(BaseModel):
    """A custom tool takes free text. The model is shown a function of one string."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat | None = None

    def function(self) -> Json:
        notes = [self.description, f'Pass the whole raw input as the string "{ARGUMENT}".']
        if self.format and self.format.definition:
            notes += ["It must follow this grammar:", self.format.definition]
        schema = {
            "type": "object",
            "properties": {ARGUMENT: {"type": "string"}},
            "required": [ARGUMENT],
            "additionalProperties": False,
        }
        description = "\n".join(filter(None, notes))
        return {"name": self.name, "description": description, "parameters": schema, "strict": True}


class ToolGroup(BaseModel):
    """A namespace. The model is shown its tools as NAMESPACE__NAME."""

    type: Literal["namespace"]
    name: _NamespaceName
    description: str = ""
    tools: Annotated[list[FlatFunctionTool | FreeformTool], FIRST_ERROR]


class HostedTool(BaseModel, extra="allow"):
    """One that is built into OpenAI's service or models, such as web_search. It is left out."""

    type: str = Field(json_schema_extra={"not": {"enum": list(_OWN_TYPES)}})


def _type_of(value: Any) -> str:
    return str(value.get("type") if isinstance(value, dict) else getattr(value, "type", None))


Tool = Annotated[
    Annotated[FlatFunctionTool, Tag("FlatFunctionTool")]
    | Annotated[FreeformTool, Tag("FreeformTool")]
    | Annotated[ToolGroup, Tag("ToolGroup")]
    | Annotated[HostedTool, Tag("HostedTool")],
    Discriminator(lambda tool: _OWN_TYPES.get(_type_of(tool), "HostedTool")),
]


class FlatToolChoice(FunctionName):
    type: Literal["function", "custom"]
    namespace: str | None = None


class AllowedTool(BaseModel):
    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(BaseModel):
    type: Literal["allowed_tools"]
    mode: Mode = "auto"
    tools: Annotated[list[AllowedTool], FIRST_ERROR]


ToolChoice = FlatToolChoice | AllowedTools | Mode


def refuse_hosted(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("type") not in _CHOICE_TYPES:
        raise ValueError(f"demands a tool of type {quoted(_type_of(choice))}, {_NOT_RUN}")
    return choice


def qualified(name: str, namespace: str | None) -> str:
    """Two underscores, since every call format and every outside engine allows them in a name."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Offer(NamedTuple):
    """A tool that the model can call."""

    tool: FlatFunctionTool | FreeformTool
    group: ToolGroup | None
    field: str  # its place in the request

    @property
    def namespace(self) -> str | None:
        return self.group.name if self.group else None

    @property
    def name(self) -> str:
        return qualified(self.tool.name, self.namespace)

    def spellings(self) -> list[tuple[str | None, str | None]]:
        """As (namespace, name), each way in which `tool_choice` can refer to it."""
        own = (self.namespace, self.tool.name)
        return [own, (None, self.tool.name), (self.namespace, None)] if self.group else [own]


class Toolbox:
    """A request's tools, from the lists in its fields, as far as `choice` allows them."""

    def __init__(self, lists: Mapping[str, Sequence[Tool]], choice: ToolChoice) -> None:
        if (count := sum(_count(tool) for tools in lists.values() for tool in tools)) > _MAX_TOOLS:
            raise invalid("tools", f"may have {_MAX_TOOLS} entries, not {count}")
        tools = [(f"{name}[{i}]", tool) for name in lists for i, tool in enumerate(lists[name])]
        self._hosted = [tool.type for _, tool in tools if isinstance(tool, HostedTool)]
        self._offers = list(_offers(tools))
        self._choice: str | Json
        if isinstance(choice, FlatToolChoice):
            self._choice = {"name": self._named(choice)}
        elif isinstance(choice, AllowedTools):
            self._offers, self._choice = self._allowed(choice), choice.mode
        else:
            self._choice = choice
        if self._choice == "required" and self._hosted and not self._offers:
            problem = f"demands a tool of type {quoted(self._hosted[0])}, {_NOT_RUN}"
            raise invalid("tool_choice", problem, Reason.UNSUPPORTED_PARAMETER)
        self.by_name = {offer.name: offer for offer in self._offers}
        # A worker counts the tools that it was sent.
        self.field_names = {
            f"tools[{index}].{part}": f"{offer.field}.{part}"
            for index, offer in enumerate(self._offers)
            for part in ("name", "parameters")
        }

    def options(self) -> ChatOptions:
        functions, last_group = [], None
        for offer in self._offers:
            function = offer.tool.function() | {"name": offer.name}
            if offer.group and offer.group is not last_group and offer.group.description:
                about = f"About the {qualified('*', offer.namespace)} tools: "
                texts = [function["description"], about + offer.group.description]
                function["description"] = "\n".join(filter(None, texts))
            functions.append(function)
            last_group = offer.group
        return present(tools=functions, tool_choice=self._choice)

    def ignored(self) -> Iterator[str]:
        yield from (f"tools[{kind}]" for kind in self._hosted)
        for tool, _, field in self._offers:
            if isinstance(tool, FreeformTool) and tool.format and tool.format.type != "text":
                yield f"{field}.format"  # the model reads it, and is not held to it

    def _named(self, choice: FlatToolChoice) -> str:
        wanted = choice.namespace, choice.name
        matches = [offer for offer in self._offers if wanted in offer.spellings()]
        return matches[0].name if len(matches) == 1 else qualified(choice.name, choice.namespace)

    def _allowed(self, choice: AllowedTools) -> list[Offer]:
        known = {spelling for offer in self._offers for spelling in offer.spellings()}
        wanted = set()
        for index, entry in enumerate(choice.tools):
            if entry.type not in _OWN_TYPES:
                continue
            whole_group = entry.type == "namespace"
            spelling = (entry.name, None) if whole_group else (entry.namespace, entry.name)
            if spelling not in known:
                problem = f"names {quoted(entry.name or '')}, which is not among tools"
                raise invalid(f"tool_choice.tools[{index}]", problem)
            wanted.add(spelling)
        # A bare name means a tool in a namespace only if no tool outside one has that name.
        bare = {(None, offer.tool.name) for offer in self._offers if not offer.group}
        in_groups = wanted - bare
        return [
            offer
            for offer in self._offers
            if not (in_groups if offer.group else wanted).isdisjoint(offer.spellings())
        ]


def _count(tool: Tool) -> int:
    return len(tool.tools) or 1 if isinstance(tool, ToolGroup) else 1


def _offers(tools: Sequence[tuple[str, Tool]]) -> Iterator[Offer]:
    for field, tool in tools:
        if isinstance(tool, ToolGroup):
            for index, inner in enumerate(tool.tools):
                yield Offer(inner, tool, f"{field}.tools[{index}]")
        elif not isinstance(tool, HostedTool):
            yield Offer(tool, None, field)
