import pytest

from tests.workers.desk import Desk


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture
async def front(desk, postgres_url):
    """A runtime that leaves all work to workers."""
    async with desk.runtime(postgres_url, pin="call") as runtime:
        runtime.use_workers()
        yield runtime
