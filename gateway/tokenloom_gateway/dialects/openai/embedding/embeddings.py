"""The body and the reply of /v1/embeddings, with vLLM's and llama.cpp's further fields."""

import base64
import sys
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PlainValidator

from tokenloom.internal.requests import embed_request
from tokenloom.internal.rpc.transport import MAX_EMBED_INPUTS
from tokenloom.v1.embed_pb2 import EmbedRequest, EmbedResponse
from tokenloom_gateway.dialects.common.requests.fields import (
    ALL_TOKENS,
    Integer,
    Number,
    TokensToKeep,
    also,
)
from tokenloom_gateway.dialects.openai import shapes
from tokenloom_gateway.dialects.openai.embedding import vectors
from tokenloom_gateway.dialects.openai.requests import SpeltPrompts, as_prompts
from tokenloom_gateway.limits.json_output import LongList

_FIELD_NAMES = {
    "inputs": "input",
    "inputs[]": "input[]",
    "max_tokens": "truncate_prompt_tokens",
    "no_special_tokens": "add_special_tokens",
}

_NO_NORM, _EUCLIDEAN = -1, 2


def _as_inputs(inputs: Any) -> list[str | list[int]]:
    if len(prompts := as_prompts(inputs)) > MAX_EMBED_INPUTS:
        raise ValueError(f"may have {MAX_EMBED_INPUTS} entries, not {len(prompts)}")
    return prompts


class EmbeddingBody(BaseModel):
    model: str | None = None
    """Optional while only one model is served, or with `--default-model`."""
    input: Annotated[list[str | list[int]], PlainValidator(_as_inputs, SpeltPrompts)]
    """A string, this model's token ids, or a list of either."""
    encoding_format: Literal["float", "base64"] = "float"
    """`base64` packs the numbers as `embed_dtype` and `endianness` say."""
    embed_dtype: vectors.Dtype = "float32"
    """For `base64`. The `openai` client decodes only the default."""
    endianness: Literal["native", "little", "big"] = "little"
    """For `base64`."""
    dimensions: Integer | None = None
    """Keeps only this many values, and restores unit length."""
    normalize: bool | None = also("normalize", "use_activation")
    """Whether to scale to unit length. By default the checkpoint decides."""
    embd_normalize: Annotated[Integer, Field(ge=_NO_NORM, le=1000)] | None = None
    """As in llama.cpp: -1 for no scaling, 0 for the range of int16, or the p of a p-norm."""
    truncate: bool = False
    """Cuts an input to the model's context. Otherwise a longer input is refused."""
    truncate_prompt_tokens: TokensToKeep | None = None
    """Cuts a longer input to this many tokens. -1 keeps as many as fit."""
    truncation_side: Literal["left", "right"] = "right"
    """`left` cuts the start of an input, and not its end."""
    add_special_tokens: bool = True
    """False leaves out the tokens that the tokenizer adds, such as `[CLS]`."""
    prompt_name: str | None = None
    """Puts the checkpoint's prompt of this name before each text."""
    input_type: str | None = None
    """Picks the checkpoint's prompt for a `query` or for a `document`."""
    timeout: Number | None = None
    """Seconds after which the request fails."""

    @property
    def norm(self) -> int | None:
        """As llama.cpp numbers them. None is the model's own way."""
        if self.embd_normalize is not None or self.normalize is None:
            return self.embd_normalize
        return _EUCLIDEAN if self.normalize else _NO_NORM

    def field_names(self) -> dict[str, str]:
        cutting = "truncate" if self.truncate else "truncate_prompt_tokens"
        scaling = "normalize" if self.embd_normalize is None else "embd_normalize"
        return _FIELD_NAMES | {"truncate": cutting, "unnormalized": scaling}

    def ignored(self) -> Iterator[str]:
        if self.encoding_format == "float" and self.embed_dtype != "float32":
            yield "embed_dtype"
        if self.normalize is not None and self.normalize != (self.norm != _NO_NORM):
            yield "normalize"  # embd_normalize wins

    def request(self) -> EmbedRequest:
        """A field stays unset where it asks for nothing, so that an older worker can answer."""
        keep = self.truncate_prompt_tokens or None
        cuts = self.truncate or keep is not None
        request = embed_request(
            self.input, self.model, self.dimensions, cuts, self.prompt_name, self.input_type
        )
        if keep is not None and keep < ALL_TOKENS:
            request.max_tokens = max(keep, 0)
        request.keep_end = cuts and self.truncation_side == "left"
        request.no_special_tokens = not self.add_special_tokens
        request.unnormalized = self.norm == _NO_NORM
        return request


def embedding_list(response: EmbedResponse, body: EmbeddingBody) -> shapes.EmbeddingList:
    order = sys.byteorder if body.endianness == "native" else body.endianness

    def entry(index: int) -> shapes.Embedding:
        values = response.embeddings[index].values[:]
        if body.norm is not None and body.norm != _NO_NORM:
            values = vectors.normalized(values, body.norm)
        if body.encoding_format == "float":
            return {"object": "embedding", "index": index, "embedding": values}
        packed = base64.b64encode(vectors.packed(values, body.embed_dtype, order == "big"))
        return {"object": "embedding", "index": index, "embedding": packed.decode()}

    data = LongList(lambda: map(entry, range(len(response.embeddings))), batch=1)
    tokens = response.prompt_tokens
    return {
        "object": "list",
        "model": body.model or response.model,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        "data": data,
    }
