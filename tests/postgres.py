"""Throwaway PostgreSQL clusters and PgBouncers on loopback, for the tests and the benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psycopg

URL_VARIABLE = "HANDRAIL_TEST_POSTGRES"
INSTALL = "sudo apt-get install postgresql pgbouncer"

# Neither server will run as root.
_ACCOUNT = {"user": "nobody", "group": "nogroup", "extra_groups": []} if os.geteuid() == 0 else {}


def program(name):
    """The path of a server's program, or None. Debian keeps them off PATH."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    return shutil.which(name, path=os.pathsep.join([*map(str, versions), os.environ.get("PATH", ""), "/usr/sbin"]))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def execute(url, sql, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def fresh_schema(url):
    """The URL of an empty store. A schema is far quicker to make than a database."""
    name = f"test_{os.urandom(6).hex()}"
    execute(url, f"CREATE SCHEMA {name}")
    try:
        yield f"{url}{'&' if '?' in url else '?'}options=-csearch_path%3D{name}"
    finally:
        if url == os.environ.get(URL_VARIABLE):
            execute(url, f"DROP SCHEMA {name} CASCADE")


class _Server:
    def __init__(self):
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.folder = Path(tempfile.mkdtemp(prefix="handrail-postgres-"))
        self._process = None
        if _ACCOUNT:
            shutil.chown(self.folder, _ACCOUNT["user"])

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.folder)

    def start(self):
        log = self.folder / "log"
        with log.open("a") as output:
            self._process = subprocess.Popen(self.command, stdout=output, stderr=output, cwd=self.folder, **_ACCOUNT)
        deadline = time.monotonic() + 60
        while True:
            try:
                return execute(self.url, "SELECT 1")
            except psycopg.OperationalError:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self._process.kill()
                    raise RuntimeError(f"the server did not start:\n{log.read_text()}") from None
                time.sleep(0.05)

    def stop(self, how=signal.SIGINT):
        """To PostgreSQL, SIGINT is an orderly shutdown, and SIGQUIT is a crash."""
        self._process.send_signal(how)
        self._process.wait()


class Cluster(_Server):
    """With `durable`, it has PostgreSQL's default settings. Its collation is not by bytes, as most servers' is not."""

    def __init__(self, durable=False):
        super().__init__()
        data = self.folder / "data"
        options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-sync", "--locale=C"]
        collation = ["--locale-provider=icu", "--icu-locale=en"]
        subprocess.run(
            [program("initdb"), *options, *collation, data], check=True, capture_output=True, cwd="/", **_ACCOUNT
        )
        self.command = [program("postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.command += [] if durable else ["-F"]


class PgBouncer(_Server):
    """In transaction mode, with so few server connections that clients are sure to share them."""

    def __init__(self, cluster):
        super().__init__()
        (self.folder / "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={cluster.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        self.command = [program("pgbouncer"), "ini"]

    def stop(self, how=None):
        self._process.kill()
        self._process.wait()
