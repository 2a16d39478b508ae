"""The coordinator's SQLite database. It holds decisions, not measurements."""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from nodeagent.coordinator.arrays import Member
from nodeagent.coordinator.events import SaveLogEnds, Submitted
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import NodeRecord
from nodeagent.coordinator.vault import Vault
from nodeagent.errors import RefusedError, UnavailableError
from nodeagent.model import codec
from nodeagent.model.attempt import LogEnd
from nodeagent.model.status import Credential, JobState

DATABASE = "fleet.db"
_KEY_FILE = "secrets.key"

# Append only: entry N takes a database from version N to N + 1.
MIGRATIONS = [
    """
    CREATE TABLE nodes (name TEXT PRIMARY KEY, inventory TEXT NOT NULL);
    CREATE TABLE jobs (
        arrival    INTEGER PRIMARY KEY,
        id         TEXT NOT NULL UNIQUE,
        request_id TEXT NOT NULL UNIQUE,
        name       TEXT NOT NULL,
        ended      INTEGER NOT NULL,
        job        TEXT NOT NULL,
        secrets    TEXT NOT NULL
    );
    CREATE INDEX jobs_by_name ON jobs (name, arrival);
    CREATE INDEX live_jobs ON jobs (arrival) WHERE NOT ended;
    CREATE TABLE submissions (id TEXT PRIMARY KEY, request_id TEXT NOT NULL UNIQUE, request TEXT NOT NULL);
    """,
    """
    ALTER TABLE nodes RENAME COLUMN inventory TO record;
    UPDATE nodes SET record = '{"inventory":' || record || '}';
    CREATE TABLE log_ends (
        attempt_id TEXT NOT NULL,
        node       TEXT NOT NULL,
        saved_at   REAL NOT NULL,
        ends       TEXT NOT NULL,
        PRIMARY KEY (attempt_id, node)
    );
    CREATE INDEX log_ends_by_age ON log_ends (saved_at);
    """,
    "CREATE TABLE credentials (id TEXT PRIMARY KEY, digest TEXT NOT NULL UNIQUE, credential TEXT NOT NULL)",
    """
    CREATE TABLE attempts (
        id         TEXT PRIMARY KEY,
        job_id     TEXT NOT NULL,
        user       TEXT NOT NULL,
        gpus       INTEGER NOT NULL,
        started_at REAL NOT NULL,
        ended_at   REAL NOT NULL
    );
    CREATE INDEX attempts_by_end ON attempts (ended_at);
    WITH every (job_id, user, attempt) AS (
        SELECT id, json_extract(job, '$.user'), json_extract(job, '$.attempt') FROM jobs
        UNION ALL SELECT jobs.id, json_extract(job, '$.user'), value FROM jobs, json_each(job, '$.past')
    )
    INSERT OR IGNORE INTO attempts SELECT
        json_extract(attempt, '$.id'), job_id, user,
        (SELECT total(json_array_length(value, '$.gpus')) FROM json_each(attempt, '$.bundles')),
        json_extract(attempt, '$.started_at'), json_extract(attempt, '$.ended_at')
    FROM every WHERE attempt IS NOT NULL
    """,
    """
    CREATE TABLE busy (
        quarter     INTEGER,
        user        TEXT,
        gpu_seconds REAL NOT NULL,
        PRIMARY KEY (quarter, user)
    ) WITHOUT ROWID
    """,
]
_PAGE = 200


@dataclass(frozen=True)
class Submission:
    """What came in through Ray's Jobs API."""

    id: str
    request_id: str  # Its job's.
    request: str = field(repr=False)  # The JSON that the client sent.


class Tenure(NamedTuple):
    """An attempt whose workers started."""

    attempt_id: str
    job_id: str
    user: str
    gpus: int
    started_at: float
    ended_at: float


class Store:
    def __init__(self, path: Path, vault: Vault | None = None) -> None:
        self._vault = vault or Vault(path.with_name(_KEY_FILE))
        os.close(os.open(path, os.O_CREAT, 0o600))  # SQLite gives its journals this file's mode.
        self.path = path
        self._db = sqlite3.connect(path)
        try:
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;")
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            raise RefusedError(f"cannot open the database {path}: {error}") from None
        if version > len(MIGRATIONS):
            raise RefusedError(
                f"{path} has format {version}, and this release reads up to {len(MIGRATIONS)}", hint="upgrade nodeagent"
            )
        for number, script in enumerate(MIGRATIONS[version:], start=version + 1):
            self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")

    def close(self) -> None:
        self._db.close()

    def save(self, nodes: Iterable[NodeRecord], jobs: Iterable[Submitted], logs: Iterable[SaveLogEnds] = ()) -> None:
        """In one transaction. A job's secrets go when it ends."""
        with self._db:
            for node in nodes:
                self._db.execute("INSERT OR REPLACE INTO nodes VALUES (?, ?)", (node.inventory.name, codec.dumps(node)))
            for log in logs:
                row = (log.attempt_id, log.node, time.time(), codec.dumps(log.ends))
                self._db.execute("INSERT OR REPLACE INTO log_ends VALUES (?, ?, ?, ?)", row)
            for entry in jobs:
                job, ended = entry.job, entry.job.state.ended
                secrets = self._vault.seal({} if ended else entry.secrets, job.id)
                self._db.execute(
                    "INSERT INTO jobs (id, request_id, name, ended, job, secrets) VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT"
                    " (id) DO UPDATE SET ended = excluded.ended, job = excluded.job, secrets = excluded.secrets",
                    (job.id, job.request_id, job.spec.name, ended, codec.dumps(job), secrets),
                )
                over = (each for each in job.attempts if each.started_at and each.ended_at)
                rows = ((each.id, job.id, job.user, each.gpu_count, each.started_at, each.ended_at) for each in over)
                self._db.executemany("INSERT OR IGNORE INTO attempts VALUES (?, ?, ?, ?, ?, ?)", rows)

    def nodes(self) -> list[NodeRecord]:
        return [codec.loads(NodeRecord, text) for (text,) in self._db.execute("SELECT record FROM nodes")]

    def log_ends(self, attempt_id: str, node: str) -> tuple[LogEnd, ...]:
        query = "SELECT ends FROM log_ends WHERE attempt_id = ? AND node = ?"
        row = self._db.execute(query, (attempt_id, node)).fetchone()
        return codec.loads(tuple[LogEnd, ...], row[0]) if row else ()

    def drop_log_ends(self, older_than: float) -> bool:
        """A page of them, so that nothing waits for long. Says whether there may be more."""
        query = "DELETE FROM log_ends WHERE rowid IN (SELECT rowid FROM log_ends WHERE saved_at < ? LIMIT ?)"
        with self._db:
            return self._db.execute(query, (time.time() - older_than, _PAGE)).rowcount == _PAGE

    def forget_nodes(self) -> None:
        """Only while no job holds a node. Those that come back are simply added again."""
        with self._db:
            self._db.execute("DELETE FROM nodes WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE NOT ended)")

    def live_jobs(self) -> list[Submitted]:
        rows = self._db.execute("SELECT id, job, secrets FROM jobs WHERE NOT ended ORDER BY arrival")
        return [Submitted(codec.loads(Job, job), self._vault.unseal(sealed, job_id)) for job_id, job, sealed in rows]

    def all_jobs(self, array_id: str | None = None) -> Iterator[Job]:
        """In order of arrival, a page at a time, so that a slow reader holds no transaction open."""
        last, which = 0, "id BETWEEN :array || '_0' AND :array || '_:'" if array_id else "1"
        query = f"SELECT arrival, job FROM jobs WHERE arrival > :last AND {which} ORDER BY arrival LIMIT {_PAGE}"
        while rows := self._db.execute(query, {"last": last, "array": array_id}).fetchall():
            last = rows[-1][0]
            yield from (codec.loads(Job, text) for _, text in rows)

    def latest_ended(self, count: int) -> list[Job]:
        """By arrival, the latest first."""
        rows = self._db.execute("SELECT job FROM jobs WHERE ended ORDER BY arrival DESC LIMIT ?", (count,))
        return [codec.loads(Job, text) for (text,) in rows]

    def members(self, array_id: str) -> list[Member]:
        """Those that have not ended read as queued: the core knows better."""
        query = (
            "SELECT id, CASE WHEN ended THEN json_extract(job, '$.state', '$.exit_code', '$.started_at', '$.ended_at')"
            " END FROM jobs WHERE id BETWEEN :array || '_0' AND :array || '_:' ORDER BY arrival"
        )
        rows = self._db.execute(query, {"array": array_id})
        ends = ((job_id, json.loads(end or '["queued", null, null, null]')) for job_id, end in rows)
        return [Member(job_id, JobState(state), *rest) for job_id, (state, *rest) in ends]

    def tenures(self, since: float) -> Iterator[Tenure]:
        """Those that have ended since then, a page at a time."""
        query = f"SELECT * FROM attempts WHERE (ended_at, id) > (?, ?) ORDER BY ended_at, id LIMIT {10 * _PAGE}"
        last = since, ""
        while page := [Tenure(*row) for row in self._db.execute(query, last)]:
            last = page[-1].ended_at, page[-1].attempt_id
            yield from page

    def add_busy(self, milliseconds: Mapping[tuple[str, int], int]) -> None:
        """GPU time, by user and quarter of an hour."""
        statement = "INSERT INTO busy VALUES (?, ?, ?) ON CONFLICT (quarter, user)"
        statement += " DO UPDATE SET gpu_seconds = gpu_seconds + excluded.gpu_seconds"
        self._write(statement, [(quarter, user, time / 1000) for (user, quarter), time in milliseconds.items()])

    def busy(self, from_quarter: int) -> Iterator[tuple[str, int, float]]:
        return self._db.execute("SELECT user, quarter, gpu_seconds FROM busy WHERE quarter >= ?", (from_quarter,))

    def job_by_id(self, job_id: str) -> Job | None:
        return self._latest("id", job_id)

    def job_by_name(self, name: str, user: str | None = None) -> Job | None:
        """The user's own latest, or else anyone's."""
        query = "SELECT job FROM jobs WHERE name = ? AND json_extract(job, '$.user') = ? ORDER BY arrival DESC LIMIT 1"
        row = self._db.execute(query, (name, user)).fetchone() if user else None
        return codec.loads(Job, row[0]) if row else self._latest("name", name)

    def job_by_request(self, request_id: str) -> Job | None:
        return self._latest("request_id", request_id)

    def announce_submission(self, submission: Submission) -> None:
        """It exists from the moment that its job is saved. If that never happens, its id stays free."""
        row = (submission.id, submission.request_id, submission.request)
        self._write("INSERT OR REPLACE INTO submissions VALUES (?, ?, ?)", [row])

    def delete_submission(self, submission_id: str) -> None:
        """Its job stays."""
        with self._db:
            self._db.execute("DELETE FROM submissions WHERE id = ?", (submission_id,))

    def submissions(self) -> list[tuple[Submission, str]]:
        """Each with its job's id, in order of arrival."""
        return self._submissions("1")

    def submission(self, submission_id: str) -> tuple[Submission, str] | None:
        return next(iter(self._submissions("submissions.id = ?", submission_id)), None)

    def submission_of_job(self, job_id: str) -> tuple[Submission, str] | None:
        return next(iter(self._submissions("jobs.id = ?", job_id)), None)

    def credentials(self) -> dict[str, Credential]:
        """By digest."""
        rows = self._db.execute("SELECT digest, credential FROM credentials ORDER BY rowid")
        return {digest: codec.loads(Credential, text) for digest, text in rows}

    def save_credentials(self, by_digest: Mapping[str, Credential]) -> None:
        rows = [(each.id, digest, codec.dumps(each)) for digest, each in by_digest.items()]
        self._write("INSERT OR REPLACE INTO credentials VALUES (?, ?, ?)", rows)

    def _write(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        try:
            with self._db:
                self._db.executemany(statement, rows)
        except sqlite3.Error as error:
            raise UnavailableError(f"the coordinator cannot write its database: {error}") from None

    def _submissions(self, condition: str, *values: str) -> list[tuple[Submission, str]]:
        query = (
            "SELECT jobs.id, submissions.id, request_id, request FROM submissions JOIN jobs USING (request_id)"
            f" WHERE {condition} ORDER BY arrival"
        )
        return [(Submission(*row), job_id) for job_id, *row in self._db.execute(query, values)]

    def _latest(self, column: str, value: str) -> Job | None:
        query = f"SELECT job FROM jobs WHERE {column} = ? ORDER BY arrival DESC LIMIT 1"
        row = self._db.execute(query, (value,)).fetchone()
        return codec.loads(Job, row[0]) if row else None


def back_up(database: Path, copy: Path) -> None:
    """Copies a database that is in use, as of one moment. It has a connection of its own, for use in a thread.

    By the time that the copy is restored, its jobs may have run, and its deadlines been lifted. So the jobs are held,
    and nothing in it stops what is running.
    """
    with closing(sqlite3.connect(database)) as live:
        live.execute("VACUUM INTO ?", (str(copy),))
    with closing(Store(copy, Vault(database.with_name(_KEY_FILE)))) as store:
        unfinished = store.live_jobs()
        for entry in unfinished:
            entry.job.held = True
            if entry.job.attempt:
                entry.job.attempt.restored = True
        nodes = [replace(n, drains=tuple(replace(drain, deadline=None) for drain in n.drains)) for n in store.nodes()]
        store.save(nodes, unfinished)
