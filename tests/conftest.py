import gc
import os
from pathlib import Path

import certifi
import pytest

from tests import postgres


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skip_on_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skip_on_ci((yield))


def _no_skip_on_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"no test may skip on CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    # A quarter of the time goes in waiting for servers and processes, which one more worker fills.
    return os.process_cpu_count() + 1


def pytest_collection_modifyitems(items):
    # Begun last, the longest test would leave the other cores idle.
    items.sort(key=lambda item: "soak" not in item.name)
    # Every library is loaded by now, and each full collection would go through them all again.
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    if any(postgres.INSTALL in str(report.longrepr) for report in terminalreporter.stats.get("skipped", ())):
        terminalreporter.write_line(f"Tests that need PostgreSQL were skipped. To run them: {postgres.INSTALL}")


@pytest.fixture(scope="session", autouse=True)
def one_trusted_certificate(tmp_path_factory):
    """No test uses TLS, but every HTTP client that is built would read the whole list of authorities."""
    first, end, _ = Path(certifi.where()).read_bytes().partition(b"-----END CERTIFICATE-----\n")
    (path := tmp_path_factory.mktemp("tls") / "one.pem").write_bytes(first + end)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(path))
        yield


@pytest.fixture(scope="session")
def needs_program():
    def check(name):
        if not postgres.program(name):
            pytest.skip(f"{name} is missing: {postgres.INSTALL}")

    return check


@pytest.fixture(scope="session")
def postgres_server(needs_program):
    """The URL of a server that all tests share, so none may stop it."""
    if url := os.environ.get(postgres.URL_VARIABLE):
        yield url
    else:
        needs_program("initdb")
        with postgres.Cluster() as cluster:
            yield cluster.url


@pytest.fixture
def postgres_url(postgres_server):
    with postgres.fresh_schema(postgres_server) as url:
        yield url


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path):
    """A fresh location of each kind, for `Runtime(store=...)`."""
    return _location(request, tmp_path)


@pytest.fixture(params=["sqlite", "postgres"])
def durable_store(request, tmp_path):
    """A fresh location of each kind that outlives a runtime and can be shared between processes."""
    return _location(request, tmp_path)


def _location(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return ":memory:" if request.param == "memory" else str(tmp_path / "desk.db")
