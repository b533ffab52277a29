"""Alembic's entry point. `database` supplies the connection, and holds the lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="surecall_version")
context.run_migrations()
