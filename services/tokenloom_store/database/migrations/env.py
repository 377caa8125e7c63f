"""Alembic runs this, for `versions.upgrade`."""

from alembic import context

from tokenloom_store.database.versions import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
