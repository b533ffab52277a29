import multiprocessing
import stat
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text

from surecall.core.errors import SetupError
from surecall.core.network import find_free_port
from surecall.store.api_keys import ApiKeyStore
from surecall.store.database import Database, parse_database_url
from surecall.store.tables import KEYS, METADATA


def test_migrations_build_the_declared_schema(database):
    with database._engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "surecall_version"})
        assert compare_metadata(context, METADATA) == []


def start_frontend(url, name, barrier):
    barrier.wait()
    ApiKeyStore(Database(url)).create_key(name)


def test_concurrent_frontends_migrate_one_database(url):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)
    frontends = [context.Process(target=start_frontend, args=(url, name, barrier)) for name in "abcd"]
    for frontend in frontends:
        frontend.start()
    for frontend in frontends:
        frontend.join(30)
    with closing(Database(url)) as database:
        assert [key.name for key in ApiKeyStore(database).list_keys()] == list("abcd")


def test_default_database_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    with closing(Database(None)) as database:
        ApiKeyStore(database).create_key("ann")
        created_paths = list(tmp_path.rglob("*"))
        assert tmp_path / "surecall" / "surecall.db-wal" in created_paths
        assert not any(path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO) for path in created_paths)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql", "postgresql+asyncpg", "postgresql+psycopg2"])
def test_postgres_url_variants_are_normalized(scheme):
    url = parse_database_url(f"{scheme}://ann:p%40ss@db:6432/app?sslmode=require&connect_timeout=30\n")
    assert (url.drivername, url.password, url.port, url.database) == (
        "postgresql+psycopg",
        "p@ss",
        6432,
        "app",
    )
    assert (url.query["sslmode"], url.query["connect_timeout"]) == ("require", "30")


@pytest.mark.parametrize("address", ["/srv/a.db", "sqlite:////srv/a.db", "sqlite+aiosqlite:////srv/a.db"])
def test_sqlite_url_variants_are_normalized(address):
    assert parse_database_url(address).database == "/srv/a.db"


@pytest.mark.parametrize(
    "address",
    [
        "mysql://ann:hunter2@127.0.0.1/app",
        "postgres://ann:hunter2@127.0.0.1:port/app",
        "postgres://ann:hunter2@127.0.0.1:{port}/app",
        "postgres://ann@127.0.0.1:{port}/app?password=hunter2",
        "postgres:/ann:hunter2@127.0.0.1/app",
        "host=127.0.0.1 password=hunter2",
        "sqlite://",
        "{directory}",
        "{directory}/notes.txt",
        "{directory}/notes.txt/a.db",
    ],
)
def test_invalid_address_raises_without_password_or_side_effect(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("notes " * 100)
    with pytest.raises(SetupError, match="--database") as failure:
        Database(address.format(port=find_free_port(), directory=tmp_path))
    assert "hunter2" not in str(failure.value)
    assert (tmp_path / "notes.txt").read_text() == "notes " * 100


def test_newer_schema_is_rejected(database, url):
    database.execute(text("UPDATE surecall_version SET version_num = '9999'"))
    with pytest.raises(SetupError, match="newer Surecall"):
        Database(url)


def test_an_old_sqlite_is_rejected_at_startup(tmp_path, monkeypatch):
    monkeypatch.setattr("sqlite3.sqlite_version_info", (3, 34, 1))
    with pytest.raises(SetupError, match=r"SQLite 3\.35 or later"):
        Database(str(tmp_path / "store.db"))


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_postgres_sessions_have_timeouts_and_no_prepared_statements(database):
    with database.connect() as connection:
        for _ in range(10):
            connection.execute(select(KEYS))
        assert connection.scalar(text("SELECT count(*) FROM pg_prepared_statements")) == 0
        timeouts = [connection.scalar(text(f"SHOW {kind}_timeout")) for kind in ("statement", "lock")]
        assert timeouts == ["10s", "1s"]
