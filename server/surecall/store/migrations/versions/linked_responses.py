"""Replaces each response's copy of its history by a link to its predecessor, and indexes output items."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op
from msgspec import Raw

revision = "0002"
down_revision = "0001"

RETENTION_SECONDS = 30 * 24 * 3600
OLD_TABLE = "stored_responses_0001"


class _OutputItem(msgspec.Struct):
    id: str


class _Body(msgspec.Struct):
    previous_response_id: str | None
    output: list[_OutputItem]


class _Part(msgspec.Struct):
    text: str | None = None


class _ItemContent(msgspec.Struct):
    """The fields that are equal in an item and in its copies, which lack `id` and `status`."""

    type: str | None = None
    role: str | None = None
    call_id: str | None = None
    name: str | None = None
    content: str | list[_Part] | None = None
    arguments: Raw = Raw(b"null")
    input: str | None = None
    output: Raw = Raw(b"null")


@dataclass(kw_only=True)
class _Response:
    id: str
    owner: str
    created: int
    expires: int
    previous_id: str | None
    item_count: int
    output_item_ids: list[str]


def upgrade() -> None:
    op.drop_index("ix_stored_responses_expires")
    op.rename_table("stored_responses", OLD_TABLE)
    response_table = op.create_table(
        "stored_responses",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("created", sa.BigInteger, nullable=False),
        sa.Column("expires", sa.BigInteger, nullable=False, index=True),
        sa.Column("previous_id", sa.Text),
        *(sa.Column(name, sa.LargeBinary) for name in ("output", "input", "body")),
    )
    response_key = sa.ForeignKey("stored_responses.id", ondelete="CASCADE")
    item_table = op.create_table(
        "stored_output_items",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("response_id", sa.Text, response_key, nullable=False, index=True),
    )
    responses = _read_responses()
    _extend_retention(responses)
    for response in responses.values():
        old_row = _read_row(response.id)
        start = responses[response.previous_id].item_count if response.previous_id else 0
        end = response.item_count - len(response.output_item_ids)
        items = msgspec.json.decode(old_row.history, type=list[Raw])
        row = {name: getattr(response, name) for name in ("id", "owner", "created", "expires", "previous_id")}
        row |= {"input": msgspec.json.encode(items[start:end]), "output": msgspec.json.encode(items[end:])}
        op.bulk_insert(response_table, [row | {"body": old_row.body}])
        op.bulk_insert(
            item_table, [{"id": id, "response_id": response.id} for id in response.output_item_ids]
        )
    op.drop_table(OLD_TABLE)


def _read_row(response_id: str) -> sa.Row[*tuple[Any, ...]]:
    """One row at a time, because the table can be larger than memory."""
    query = sa.text(f"SELECT owner, expires, body, history FROM {OLD_TABLE} WHERE id = :id")
    return op.get_bind().execute(query, {"id": response_id}).one()


def _hash_prefixes(owner: str, history: bytes) -> list[bytes]:
    """The digest at index N identifies the first N items of `history`."""
    digests = [sha256(owner.encode()).digest()]
    for item in msgspec.json.decode(history, type=list[_ItemContent]):
        digests.append(sha256(digests[-1] + msgspec.json.encode(item)).digest())
    return digests


def _read_responses() -> dict[str, _Response]:
    responses: dict[str, _Response] = {}
    ids_by_digest: dict[bytes, str | None] = {}
    for response_id in op.get_bind().scalars(sa.text(f"SELECT id FROM {OLD_TABLE}")).all():
        row = _read_row(response_id)
        body, digests = msgspec.json.decode(row.body, type=_Body), _hash_prefixes(row.owner, row.history)
        # Identical conversations have one digest, which then identifies neither.
        ids_by_digest[digests[-1]] = None if digests[-1] in ids_by_digest else response_id
        responses[response_id] = _Response(
            id=response_id,
            owner=row.owner,
            created=row.expires - RETENTION_SECONDS,
            expires=row.expires,
            previous_id=body.previous_response_id,
            item_count=len(digests) - 1,
            output_item_ids=[item.id for item in body.output],
        )
    for response in responses.values():
        if response.previous_id is not None and response.previous_id not in responses:
            # Its predecessor is gone. Link to the nearest remaining one, and keep the items in between.
            digests = _hash_prefixes(response.owner, _read_row(response.id).history)
            end = response.item_count - len(response.output_item_ids)
            candidates = (
                ids_by_digest.get(digest) for digest in reversed(digests[: min(end + 1, response.item_count)])
            )
            response.previous_id = next(filter(None, candidates), None)
    return responses


def _extend_retention(responses: dict[str, _Response]) -> None:
    """No response may expire before one that continues it."""
    for response in sorted(responses.values(), key=lambda response: -response.expires):
        predecessor = responses.get(response.previous_id or "")
        while predecessor and predecessor.expires < response.expires:
            predecessor.expires = response.expires
            predecessor = responses.get(predecessor.previous_id or "")
