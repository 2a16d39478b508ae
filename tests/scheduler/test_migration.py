"""Fair share counts the GPU time in a database from before it existed."""

import json
import sqlite3
from contextlib import closing

from nodeagent.coordinator.events import Submitted
from nodeagent.coordinator.store import MIGRATIONS, Store


def attempt(name, gpus, started_at, ended_at):
    """As format 3 has it, with a bundle of so many GPUs on each of two nodes."""
    bundles = [
        {"index": rank, "node": node, "gpus": list(range(gpus)), "gpu_uuids": [f"{node}/{n}" for n in range(gpus)]}
        | {"millicpus": 1000, "memory_bytes": 1, "first_rank": rank, "workers": 1}
        for rank, node in enumerate("ab")
    ]
    times = {"started_at": started_at, "ended_at": ended_at}
    return {"id": name, "number": 1, "bundles": bundles, "master_address": "a.example", **times}


def job(name, user, state, attempt=None, past=()):
    spec = {"name": name, "groups": [{"command": ["train"], "shape": {}}], "code": {"in_place": "/code"}}
    stored = {"id": name, "request_id": name, "user": user, "spec": spec, "submitted_at": 1.0, "state": state}
    text = json.dumps(stored | {"attempt": attempt, "past": past})
    return name, name, name, state not in ("queued", "running"), text, "{}"


def tenures(store, since):
    return sorted((each.user, each.gpus, each.started_at, each.ended_at) for each in store.tenures(since))


def test_format_3_gains_the_attempts_that_ran_and_ended(tmp_path):
    jobs = [
        job("retried", "ann", "succeeded", attempt("r2", 4, 30.0, 40.0), [attempt("r1", 2, 10.0, 20.0)]),
        job("live", "bob", "running", attempt("l2", 1, 70.0, None), [attempt("l1", 1, 50.0, 60.0)]),
        job("cpu", "bob", "failed", attempt("c1", 0, 80.0, 90.0)),
        job("unbuilt", "cy", "failed", attempt("u1", 8, None, 95.0)),
        job("unstarted", "cy", "cancelled"),
    ]
    with closing(sqlite3.connect(path := tmp_path / "fleet.db")) as old, old:
        old.executescript(";".join([*MIGRATIONS[:3], "PRAGMA user_version = 3"]))
        old.executemany("INSERT INTO jobs (id, request_id, name, ended, job, secrets) VALUES (?, ?, ?, ?, ?, ?)", jobs)

    expected = [("ann", 4, 10, 20), ("ann", 8, 30, 40), ("bob", 0, 80, 90), ("bob", 2, 50, 60)]
    with closing(Store(path)) as store:
        assert tenures(store, since=0) == expected
        assert [each.id for each in store.all_jobs()] == [row[0] for row in jobs]
        live = store.job_by_id("live")
        live.attempt.ended_at = 99.0
        store.save((), [Submitted(live)])
        assert tenures(store, since=41) == [*expected[2:], ("bob", 2, 70, 99)]
