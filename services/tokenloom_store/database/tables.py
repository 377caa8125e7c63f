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
