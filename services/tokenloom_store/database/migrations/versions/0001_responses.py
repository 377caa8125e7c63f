"""Responses, and the events of those that run in the background."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "tokenloom_responses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("expires_at", sa.Double, index=True),
        sa.Column("reply", sa.LargeBinary, nullable=False),
        sa.Column("request", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "tokenloom_response_pages",
        _response_id(),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("page", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "tokenloom_response_jobs",
        _response_id(),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("held_until", sa.Double, nullable=False),
        sa.Column("pages", sa.Integer, nullable=False),
    )
    op.create_table(
        "tokenloom_response_starts",
        _response_id(),
        sa.Column("start", sa.LargeBinary, nullable=False),
    )


def _response_id() -> sa.Column[str]:
    response = sa.ForeignKey("tokenloom_responses.id", ondelete="CASCADE")
    return sa.Column("response_id", sa.Text, response, primary_key=True)
