"""Keys, usage records and stored responses."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

DEBIT = "UPDATE api_keys SET balance = balance - NEW.prompt - NEW.completion WHERE id = NEW.key_id;"
TRIGGER = "CREATE TRIGGER debit AFTER INSERT ON usage_records FOR EACH ROW"


def _create_table(table: str, *optional: sa.schema.SchemaItem, **required: type[sa.types.TypeEngine]) -> None:  # type: ignore[type-arg]
    columns = (sa.Column(name, kind, nullable=False) for name, kind in required.items())
    op.create_table(table, sa.Column("id", sa.Text, primary_key=True), *columns, *optional)


def upgrade() -> None:
    _create_table(
        "api_keys",
        sa.Column("balance", sa.BigInteger),
        sa.Column("rpm", sa.Integer),
        sa.Column("concurrency", sa.Integer),
        sa.Column("revoked", sa.BigInteger),
        sa.UniqueConstraint("name"),
        sa.UniqueConstraint("digest"),
        name=sa.Text,
        digest=sa.Text,
        cache_salt=sa.Text,
        created=sa.BigInteger,
    )
    _create_table(
        "usage_records",
        sa.ForeignKeyConstraint(["key_id"], ["api_keys.id"]),
        key_id=sa.Text,
        model=sa.Text,
        **dict.fromkeys(["created", "prompt", "cached", "completion", "reasoning"], sa.BigInteger),
    )
    _create_table(
        "stored_responses", owner=sa.Text, expires=sa.BigInteger, body=sa.LargeBinary, history=sa.LargeBinary
    )
    op.create_index("usage_by_key", "usage_records", ["key_id", "created"])
    op.create_index("ix_stored_responses_expires", "stored_responses", ["expires"])
    if op.get_bind().dialect.name == "sqlite":
        op.execute(f"{TRIGGER} BEGIN {DEBIT} END")
    else:
        body = f"BEGIN {DEBIT} RETURN NULL; END"
        op.execute(f"CREATE FUNCTION debit() RETURNS trigger AS $$ {body} $$ LANGUAGE plpgsql")
        op.execute(f"{TRIGGER} EXECUTE FUNCTION debit()")
