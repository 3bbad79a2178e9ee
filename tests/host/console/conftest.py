import pytest

from handrail.host import create_app
from tests.host.console.desk import Desk, listening


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
async def url(desk):
    async with listening(create_app(desk.runtime)) as url:
        yield url
