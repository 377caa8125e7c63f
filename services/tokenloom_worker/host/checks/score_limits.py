"""The limits on a ScoreRequest, whichever engine answers it."""

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc.failures import invalid
from tokenloom.internal.rpc.transport import MAX_EMBED_INPUTS
from tokenloom.v1.embed_pb2 import ScoreRequest
from tokenloom.v1.model_pb2 import CAPABILITY_CLASSIFY, CAPABILITY_RERANK, Model
from tokenloom_worker.host.checks.parameters import check_known_fields

_MAX_INSTRUCTION_CHARS = 4096  # each query's prompt repeats it
_MAX_CHUNKS = 1000


def check_request(request: ScoreRequest, model: Model) -> None:
    check_known_fields(request, "request")
    _check_ability(request, model)
    if not 1 <= (count := len(request.texts)) <= MAX_EMBED_INPUTS:
        raise invalid("texts", f"must have 1 to {MAX_EMBED_INPUTS} entries, not {count}")
    if (queries := len(request.queries)) not in (0, 1, count):
        raise invalid("queries", f"must have 1 entry or one for each of {count}, not {queries}")
    for field, value in request.ListFields():
        if field.name.startswith("max_") and value < 1:
            raise invalid(field.name, "must be at least 1")
        if field.name in ("instruction", "max_chunks") and not queries:
            raise invalid(field.name, "needs a query")
    if request.max_chunks > _MAX_CHUNKS:
        raise invalid("max_chunks", f"may be {_MAX_CHUNKS} at most")
    if len(request.instruction) > _MAX_INSTRUCTION_CHARS:
        raise invalid("instruction", f"may have {_MAX_INSTRUCTION_CHARS} characters")
    for index, query in enumerate(request.queries):
        if not query:
            raise invalid(query_field(request, index), "must not be empty")


def query_field(request: ScoreRequest, index: int) -> str:
    return f"queries[{index}]" if len(request.queries) > 1 else "queries"


def _check_ability(request: ScoreRequest, model: Model) -> None:
    if request.queries and CAPABILITY_RERANK not in model.capabilities:
        problem = "cannot rerank: that takes a cross-encoder with one label, or a reranker"
    elif not request.queries and CAPABILITY_CLASSIFY not in model.capabilities:
        problem = "cannot classify: that takes a sequence classifier, in a worker's own engine"
    else:
        return
    raise invalid("model", f"{model.names[0]} {problem}", Reason.UNSUPPORTED_OPERATION)
