import pytest

from handrail.host import create_app
from tests.host.console.desk import Desk
from tests.host.serving import listening


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture
async def url(desk):
    async with listening(create_app(desk.runtime), lifespan="on") as url:
        yield url
