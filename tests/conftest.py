import pytest


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    """A fresh location of each kind, for `Runtime(store=...)`."""
    return ":memory:" if request.param == "memory" else str(tmp_path / "desk.db")


@pytest.fixture(params=["sqlite"])
def durable_store(request, tmp_path):
    """A fresh location of each kind that outlives a runtime and can be shared between processes."""
    return str(tmp_path / "desk.db")
