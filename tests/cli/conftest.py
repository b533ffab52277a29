import pytest


@pytest.fixture(autouse=True)
def use_temporary_database(tmp_path, monkeypatch):
    monkeypatch.setenv("SURECALL_DATABASE", f"sqlite:///{tmp_path}/surecall.db")
