"""The limits on an EmbedRequest, whichever engine answers it."""

from tokenloom.internal.rpc.failures import invalid
from tokenloom.internal.rpc.transport import MAX_EMBED_INPUTS
from tokenloom.v1.embed_pb2 import EmbedRequest

_MAX_VALUES = 2**23  # the reply must fit in one message


def check_count(request: EmbedRequest, most: int = MAX_EMBED_INPUTS) -> None:
    if not 1 <= (count := len(request.inputs)) <= most:
        raise invalid("inputs", f"must have 1 to {most} entries, not {count}")


def check_shape(request: EmbedRequest, width: int) -> None:
    """`width` is the length of the model's whole vectors."""
    if request.HasField("dimensions") and not 1 <= request.dimensions <= width:
        raise invalid("dimensions", f"must be between 1 and {width}, not {request.dimensions}")
    fitting = _MAX_VALUES // max(1, request.dimensions or width)
    check_count(request, min(MAX_EMBED_INPUTS, fitting))


def input_field(request: EmbedRequest, index: int) -> str:
    return f"inputs[{index}]" if len(request.inputs) > 1 else "inputs"
