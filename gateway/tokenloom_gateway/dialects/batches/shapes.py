"""The JSON of files and batches, and how it is made from the store's messages."""

from typing import Literal

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from tokenloom.v1 import batch_pb2 as pb

Status = Literal[
    "validating",
    "failed",
    "in_progress",
    "finalizing",
    "completed",
    "expired",
    "cancelling",
    "cancelled",
]


class FileObject(TypedDict):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"]


class FileDeleted(TypedDict):
    id: str
    object: Literal["file"]
    deleted: Literal[True]


class BatchError(TypedDict):
    code: str
    message: str
    param: None
    line: None


class BatchErrors(TypedDict):
    object: Literal["list"]
    data: list[BatchError]


class BatchUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class Batch(TypedDict):
    id: str
    object: Literal["batch"]
    endpoint: str
    input_file_id: str
    completion_window: str
    status: Status
    errors: BatchErrors | None
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    cancelling_at: int | None
    completed_at: int | None
    failed_at: int | None
    expired_at: int | None
    cancelled_at: int | None
    request_counts: dict[Literal["total", "completed", "failed"], int]
    usage: BatchUsage
    metadata: dict[str, str] | None


class _Page(TypedDict):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(_Page):
    data: list[FileObject]


class BatchList(_Page):
    data: list[Batch]


def file_object(file: pb.StoredFile) -> FileObject:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size_bytes,
        "created_at": file.created_at,
        "expires_at": file.expires_at,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def file_list(page: pb.ListFilesResponse) -> FileList:
    ids = [file.id for file in page.files]
    return {**_page(ids, page.has_more), "data": list(map(file_object, page.files))}


def batch_list(page: pb.ListBatchesResponse) -> BatchList:
    ids = [batch.id for batch in page.batches]
    return {**_page(ids, page.has_more), "data": list(map(batch_object, page.batches))}


def batch_object(batch: pb.Batch) -> Batch:
    spec, progress, status = batch.spec, batch.progress, _status(batch)
    ended_at = {status: progress.ended_at}
    error = BatchError(
        code=progress.error.code, message=progress.error.message, param=None, line=None
    )
    # As at OpenAI, there are no counts before the total is known.
    counted = progress if progress.in_progress_at else pb.BatchProgress()
    ended = progress if progress.ended_at else pb.BatchProgress()
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": spec.endpoint,
        "input_file_id": spec.input_file_id,
        "completion_window": spec.completion_window,
        "status": status,
        "errors": {"object": "list", "data": [error]} if status == "failed" else None,
        "output_file_id": ended.output_file_id or None,
        "error_file_id": ended.error_file_id or None,
        "created_at": spec.created_at,
        "expires_at": spec.deadline,
        "in_progress_at": progress.in_progress_at or None,
        "finalizing_at": counted.finalizing_at or None,
        "cancelling_at": batch.cancelling_at or None,
        "completed_at": ended_at.get("completed"),
        "failed_at": ended_at.get("failed"),
        "expired_at": ended_at.get("expired"),
        "cancelled_at": ended_at.get("cancelled"),
        "request_counts": {
            "total": counted.total,
            "completed": counted.completed,
            "failed": counted.failed,
        },
        "usage": _usage(progress.usage),
        "metadata": dict(sorted(spec.metadata.items())) or None,
    }


def _status(batch: pb.Batch) -> Status:
    progress = batch.progress
    if progress.ended_at:
        if progress.HasField("error"):
            return "failed"
        return (
            "cancelled" if batch.cancelling_at else "expired" if progress.expired else "completed"
        )
    if batch.cancelling_at:
        return "cancelling"
    if not progress.in_progress_at:
        return "validating"
    return "finalizing" if progress.finalizing_at else "in_progress"


def _usage(usage: pb.BatchUsage) -> BatchUsage:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }


def _page(ids: list[str], has_more: bool) -> _Page:
    first, last = (ids[0], ids[-1]) if ids else (None, None)
    return {"object": "list", "first_id": first, "last_id": last, "has_more": has_more}
