"""A store that lasts as long as its runtime. Rows are encoded all the same, so it behaves like the others."""

from collections.abc import Iterable, Sequence
from heapq import nlargest, nsmallest

from msgspec.structs import replace

from handrail.journal.values import Wait
from handrail.stores.protocol import Commit, Document, Doomed, Key, Page, Row, RunRecord, Stale, ThreadRecord


class MemoryStore:
    needs_principal = has_workers = False
    owner = "memory"

    def __init__(self) -> None:
        self._journals: dict[str, list[Row]] = {}
        self._threads: dict[str, ThreadRecord] = {}
        self._runs: dict[str, RunRecord] = {}
        self._unfinished: dict[str, dict[str, RunRecord]] = {}
        self._keys: dict[str, Key] = {}
        self._waits: dict[str, Wait] = {}
        self._budgets: dict[str, tuple[int, int]] = {}
        self._documents: dict[tuple[str, str], Document] = {}

    async def is_alive(self, owner: str) -> bool:
        return True

    async def commit(self, commit: Commit) -> None:
        self._check(commit)
        for row in commit.rows:
            self._journals.setdefault(row.journal, []).append(row)
        if commit.thread:
            self._threads[commit.thread.id] = replace(
                commit.thread, created_at=self._threads[commit.thread.id].created_at
            )
        if commit.new_thread:
            self._threads[commit.new_thread.id] = commit.new_thread
        if commit.run:
            self._put_run(commit.run, commit.step == "update")
        if commit.keys or commit.freed_keys or commit.opened or commit.closed or commit.documents:
            self._index(commit)
        for name, limit in commit.budget_limits:
            self._budgets[name] = (self._budgets.get(name, (0, 0))[0], limit)
        if commit.charge:
            self._charge(commit.budgets, commit.charge)

    def _check(self, commit: Commit) -> None:
        for row in commit.rows:
            if row.seq != len(self._journals.get(row.journal, ())):
                raise Stale
        if commit.new_thread and commit.new_thread.id in self._threads:
            raise Stale
        if commit.keys and any(key.hash in self._keys for key in commit.keys):
            raise Stale
        for name in commit.budgets if commit.within_limits else ():
            spent, limit = self._budgets[name]
            if spent + commit.charge > limit:
                raise Stale
        if commit.run and commit.step in ("begin", "claim"):
            queued = [run.id for run in self._unfinished.get(commit.run.root, {}).values() if run.status == "queued"]
            if queued if commit.step == "begin" else commit.run.id not in queued:
                raise Stale

    def _put_run(self, run: RunRecord, is_update: bool) -> None:
        if is_update:
            if run.id not in self._runs:
                return
            run = replace(self._runs[run.id], thread=run.thread, status=run.status, owner=run.owner)
        self._runs[run.id] = run
        if run.status in ("queued", "running"):
            self._unfinished.setdefault(run.root, {})[run.id] = run
        else:
            self._finish(run)

    def _finish(self, run: RunRecord) -> None:
        if (line := self._unfinished.get(run.root)) and line.pop(run.id, None) and not line:
            del self._unfinished[run.root]

    def _index(self, commit: Commit) -> None:
        self._keys |= {key.hash: key for key in commit.keys}
        self._waits |= {wait.id: wait for wait in commit.opened}
        for key_hash in commit.freed_keys:
            self._keys.pop(key_hash, None)
        for wait_id in commit.closed:
            self._waits.pop(wait_id, None)
        for document in commit.documents:
            self._documents.setdefault((document.kind, document.key), document)

    def _charge(self, budgets: Sequence[str], micros: int) -> None:
        for name in budgets:
            spent, limit = self._budgets[name]
            self._budgets[name] = (spent + micros, limit)

    async def rows(self, journal: str, start: int, limit: int) -> list[Row]:
        return self._journals.get(journal, [])[start : start + limit]

    async def head(self, journal: str) -> int:
        return len(self._journals.get(journal, ()))

    async def thread(self, thread_id: str) -> ThreadRecord | None:
        return self._threads.get(thread_id)

    async def threads(self, page: Page) -> list[ThreadRecord]:
        found: Iterable[ThreadRecord] = (t for t in self._threads.values() if _is_on(page, t.tenant, t.subject))
        if page.after is not None:
            last = self._threads.get(page.after)
            found = (thread for thread in found if last and thread.journal < last.journal)
        return nlargest(page.limit, found, key=lambda thread: thread.journal)

    async def run(self, run_id: str) -> RunRecord | None:
        return self._runs.get(run_id)

    async def unfinished(self, root: str | None = None, limit: int | None = None) -> list[RunRecord]:
        lines = self._unfinished.values() if root is None else [self._unfinished.get(root, {})]
        return sorted((run for line in lines for run in line.values()), key=lambda run: run.id)[:limit]

    async def disown(self, run_id: str) -> None:
        if (run := self._runs.get(run_id)) and run.owner == self.owner:
            self._put_run(replace(run, owner=None), True)

    async def request_cancel(self, run_id: str) -> None:
        """No other process shares this store, so there is nobody to ask."""

    async def cancel_requests(self) -> list[str]:
        return []

    async def key(self, key_hash: str) -> Key | None:
        return self._keys.get(key_hash)

    async def wait(self, wait_id: str) -> Wait | None:
        return self._waits.get(wait_id)

    async def waits(self, page: Page) -> list[Wait]:
        found = (w for w in self._waits.values() if _is_on(page, w.principal.tenant, w.principal.subject))
        return nsmallest(page.limit, (wait for wait in found if wait.id > (page.after or "")), key=lambda wait: wait.id)

    async def expired_waits(self, now: float) -> list[Wait]:
        return [wait for wait in self._waits.values() if wait.expires_at is not None and wait.expires_at <= now]

    async def budget(self, name: str) -> tuple[int, int] | None:
        return self._budgets.get(name)

    async def document(self, kind: str, key: str) -> Document | None:
        return self._documents.get((kind, key))

    async def documents(self, kind: str, page: Page) -> list[Document]:
        found = (d for d in self._documents.values() if d.kind == kind and _is_on(page, d.tenant, d.subject))
        return nsmallest(page.limit, (d for d in found if d.key > (page.after or "")), key=lambda d: d.key)

    async def swap_document(self, old: Document | None, new: Document | None) -> bool:
        either = new or old
        assert either is not None
        current = self._documents.get((either.kind, either.key))
        if (current and current.body) != (old and old.body):
            return False
        if new:
            self._documents[new.kind, new.key] = new
        else:
            del self._documents[either.kind, either.key]
        return True

    async def remove(self, doomed: Doomed) -> int:
        who = doomed.principal and (doomed.principal.tenant, doomed.principal.subject)
        threads = {t.id for t in self._threads.values() if (t.tenant, t.subject) == who} if who else self._idle(doomed)
        for run in [r for r in self._runs.values() if {r.origin, r.thread} & threads or (r.tenant, r.subject) == who]:
            self._finish(self._runs.pop(run.id))
        for thread in threads:
            del self._journals[self._threads.pop(thread).journal]
        self._keys = {h: key if key.run in self._runs else replace(key, digest="") for h, key in self._keys.items()}
        self._waits = {name: wait for name, wait in self._waits.items() if wait.thread not in threads}
        self._documents = {
            name: d for name, d in self._documents.items() if d.thread not in threads and (d.tenant, d.subject) != who
        }
        return len(threads)

    def _idle(self, doomed: Doomed) -> set[str]:
        """The rules, and their reasons, are those of `removal`."""
        busy = {wait.thread for wait in self._waits.values()}
        runs = [
            run
            for run in self._runs.values()
            if run.status in ("queued", "running", "waiting")
            or (run.status in ("failed", "cancelled") and run.thread in busy)
        ]
        busy.update(name for run in runs for name in (run.origin, run.thread))
        threads = self._threads.values()
        if doomed.before is None:
            return {t.id for t in threads if t.id == doomed.thread and (doomed.even_if_unfinished or t.id not in busy)}
        in_use = {t.root for t in threads if t.updated_at >= doomed.before or t.id in busy}
        return {t.id for t in threads if t.root not in in_use}

    async def close(self) -> None:
        return


def _is_on(page: Page, tenant: str, subject: str | None) -> bool:
    return page.tenant in (None, tenant) and page.subject in (None, subject)
