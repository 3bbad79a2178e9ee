import pytest

from tests.host.serving import hosted


@pytest.fixture
async def site(tmp_path):
    async with hosted(tmp_path) as site:
        yield site
