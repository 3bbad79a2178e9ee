import pytest

from tests.models.servers import PROVIDERS, provider


@pytest.fixture(autouse=True)
def no_instance_metadata(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture(params=PROVIDERS)
def kind(request):
    return request.param


@pytest.fixture
async def server(kind):
    async with provider(kind) as running:
        yield running


@pytest.fixture
async def local():
    async with provider("compatible") as running:
        yield running


@pytest.fixture
def waits(monkeypatch):
    """The seconds that a model would have slept between attempts."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr("handrail.models.adapter.sleep", sleep)
    return asked
