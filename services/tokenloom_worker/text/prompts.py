"""The prompts that a sentence-transformers checkpoint puts before the texts that it embeds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tokenloom.internal.rpc.failures import invalid, quoted

_DOCUMENT = ("document", "passage", "corpus")
# The prompts that suit each input type, best first. The further types are Cohere's and NVIDIA's.
_BY_INPUT_TYPE = {
    "query": ("query",),
    "search_query": ("query",),
    "document": _DOCUMENT,
    "search_document": _DOCUMENT,
    "passage": ("passage", *_DOCUMENT),
}


@dataclass(frozen=True)
class Prompts:
    by_name: Mapping[str, str | None] = field(default_factory=dict)
    default_name: str | None = None
    are_pooled: bool = True  # their tokens count toward the vector

    def chosen(self, prompt_name: str, input_type: str) -> str:
        """Either may be empty."""
        # As in sentence-transformers, every checkpoint has these two, if only as empty texts.
        known = {"query": "", "document": "", **self.by_name}
        if input_type and input_type not in _BY_INPUT_TYPE:
            raise invalid("input_type", f'must be "query" or "document", not {quoted(input_type)}')
        if prompt_name and prompt_name not in known:
            problem = f"must be one of this model's {', '.join(known)}, not {quoted(prompt_name)}"
            raise invalid("prompt_name", problem)
        names = [prompt_name] if prompt_name else _BY_INPUT_TYPE.get(input_type)
        return next(filter(None, map(known.get, names or [self.default_name or ""])), "")
