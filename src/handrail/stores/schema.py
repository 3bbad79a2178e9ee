"""The stored format. Each migration takes a store one version on, and a new store runs them all."""

from handrail.errors import HandrailError

# Each database fills in {text}, {blob}, {real} and {clustered} with its own words.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE journal (
            journal {text} NOT NULL, seq BIGINT NOT NULL, time {real} NOT NULL, body {blob} NOT NULL,
            PRIMARY KEY (journal, seq)){clustered}""",
        """CREATE TABLE threads (
            id {text} PRIMARY KEY, journal {text} NOT NULL, root {text} NOT NULL, tenant {text} NOT NULL,
            subject {text} NOT NULL, holder {text}, moved_to {text}, base BIGINT NOT NULL,
            created_at {real} NOT NULL, updated_at {real} NOT NULL){clustered}""",
        "CREATE INDEX threads_by_age ON threads (journal)",
        "CREATE INDEX threads_by_tenant ON threads (tenant, journal)",
        "CREATE INDEX threads_by_subject ON threads (tenant, subject, journal)",
        """CREATE TABLE runs (
            id {text} PRIMARY KEY, root {text} NOT NULL, origin {text} NOT NULL, thread {text} NOT NULL,
            tenant {text} NOT NULL, subject {text} NOT NULL, status {text} NOT NULL, owner {text}, journal {text},
            seq BIGINT NOT NULL, request {blob}, cancel INTEGER NOT NULL DEFAULT 0){clustered}""",
        "CREATE INDEX runs_unfinished ON runs (root, id) WHERE status IN ('queued', 'running')",
        "CREATE TABLE keys (hash {text} PRIMARY KEY, digest {text} NOT NULL, run {text} NOT NULL){clustered}",
        """CREATE TABLE waits (
            id {text} PRIMARY KEY, thread {text} NOT NULL, tenant {text} NOT NULL, subject {text} NOT NULL,
            expires_at {real}, body {blob} NOT NULL){clustered}""",
        "CREATE INDEX waits_by_tenant ON waits (tenant, id)",
        "CREATE INDEX waits_by_subject ON waits (tenant, subject, id)",
        "CREATE INDEX waits_by_expiry ON waits (expires_at)",
        """CREATE TABLE budgets (
            name {text} PRIMARY KEY, spent_micros BIGINT NOT NULL, max_micros BIGINT NOT NULL){clustered}""",
        """CREATE TABLE documents (
            kind {text} NOT NULL, key {text} NOT NULL, body {blob} NOT NULL, tenant {text} NOT NULL,
            subject {text}, thread {text}, PRIMARY KEY (kind, key)){clustered}""",
    ),
)


def statements_from(version: int, store: str, **words: str) -> list[str]:
    """What brings a store of this format version up to date. A newer one is refused."""
    if version > len(MIGRATIONS):
        raise HandrailError(
            "STORAGE_UNAVAILABLE",
            f"{store} has format version {version}, newer than the {len(MIGRATIONS)} that this Handrail reads;"
            " upgrade Handrail",
        )
    return [sql.format(**words) for migration in MIGRATIONS[version:] for sql in migration]
