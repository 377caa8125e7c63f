"""The schema as the latest migration leaves it. Times are seconds since 1970."""

import sqlalchemy as sa

METADATA = sa.MetaData()


def _response_id() -> sa.Column[str]:
    response = sa.ForeignKey("tokenloom_responses.id", ondelete="CASCADE")
    return sa.Column("response_id", sa.Text, response, primary_key=True)


responses = sa.Table(
    "tokenloom_responses",
    METADATA,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("created_at", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.Double, index=True),  # null while it runs
    sa.Column("reply", sa.LargeBinary, nullable=False),
    sa.Column("request", sa.LargeBinary, nullable=False),
)

response_pages = sa.Table(
    "tokenloom_response_pages",
    METADATA,
    _response_id(),
    sa.Column("number", sa.Integer, primary_key=True),  # from 0
    sa.Column("page", sa.LargeBinary, nullable=False),  # a FollowResponseResponse
)

# A background response has a job until it ends. The row is small, since each page rewrites it.
response_jobs = sa.Table(
    "tokenloom_response_jobs",
    METADATA,
    _response_id(),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("holder", sa.Text, nullable=False),  # names the one run that may add pages
    sa.Column("held_until", sa.Double, nullable=False),
    sa.Column("pages", sa.Integer, nullable=False),
)

response_starts = sa.Table(
    "tokenloom_response_starts",
    METADATA,
    _response_id(),
    sa.Column("start", sa.LargeBinary, nullable=False),  # the job's Start
)

files = sa.Table(
    "tokenloom_files",
    METADATA,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False, index=True),
    sa.Column("is_listed", sa.Boolean, nullable=False),  # false until it is whole, and once deleted
    sa.Column("size_bytes", sa.BigInteger, nullable=False),  # so far
    sa.Column("filename", sa.Text, nullable=False),
    sa.Column("purpose", sa.Text, nullable=False),
    sa.Column("created_at", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.Double, index=True),  # null while a batch writes it
)

file_chunks = sa.Table(
    "tokenloom_file_chunks",
    METADATA,
    sa.Column("file_id", sa.Text, sa.ForeignKey(files.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),  # the offset of its first byte
    sa.Column("data", sa.LargeBinary, nullable=False),
)

batches = sa.Table(
    "tokenloom_batches",
    METADATA,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False, index=True),
    sa.Column("input_file_id", sa.Text, nullable=False),
    sa.Column("deadline", sa.BigInteger, nullable=False),
    sa.Column("expires_at", sa.Double, index=True),  # null until it ends
    sa.Column("cancelling_at", sa.BigInteger, nullable=False),  # or 0
    sa.Column("phase", sa.Text, nullable=False),
    sa.Column("steps", sa.BigInteger, nullable=False),  # the fence: see batches/leases.py
    sa.Column("held_until", sa.Double, nullable=False),
    sa.Column("awaited_models", sa.JSON, nullable=False),  # the known ones with unanswered lines
    sa.Column("progress", sa.LargeBinary, nullable=False),  # a BatchProgress
    sa.Column("spec", sa.LargeBinary, nullable=False),  # a BatchSpec
)

# A line has a row from its validation until its result has been moved to a file.
batch_lines = sa.Table(
    "tokenloom_batch_lines",
    METADATA,
    sa.Column(
        "batch_id", sa.Text, sa.ForeignKey(batches.c.id, ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("number", sa.BigInteger, primary_key=True),  # from 1, as an editor counts
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("places", sa.Integer, nullable=False),  # how many generations it starts
    sa.Column("custom_id", sa.Text, nullable=False),  # as JSON, which any database can hold
    sa.Column("data", sa.LargeBinary, nullable=False),  # its body while pending, then its result
    sa.Index("ix_tokenloom_batch_lines_custom_id", "batch_id", "custom_id"),
)
