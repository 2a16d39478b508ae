"""The wire and the database hold the model whole."""

import dataclasses
import sqlite3
import stat
from collections.abc import Mapping
from enum import Enum
from typing import get_args, get_origin

import pytest

from nodeagent import RefusedError
from nodeagent.coordinator.events import Submitted
from nodeagent.coordinator.job import Job
from nodeagent.coordinator.node import NodeRecord
from nodeagent.coordinator.store import MIGRATIONS, Store
from nodeagent.model import codec, gpu, node, overview, status, visit
from nodeagent.model.spec import JobSpec
from nodeagent.wire.convert import from_wire, to_wire
from nodeagent.wire.v1 import agent_pb2, control_pb2, coordinator_pb2, job_pb2, visit_pb2

ON_THE_WIRE = {
    agent_pb2: [gpu.GpuReading, node.NodeEvent],
    control_pb2: [node.Observed, node.Desired, node.Query, node.Piece],
    coordinator_pb2: [
        status.NodeStatus,
        status.GpuStatus,
        status.VenvStatus,
        status.PrefetchStatus,
        overview.Overview,
        overview.Usage,
    ],
    visit_pb2: [visit.Input],
    job_pb2: [status.JobStatus, status.LogChunk],
}


def filled(kind, *, only_required=False):
    """A value in which no field has its default."""
    if dataclasses.is_dataclass(kind):
        absent = dataclasses.MISSING
        fields = [f for f in dataclasses.fields(kind) if not only_required or f.default is f.default_factory is absent]
        return kind(**{field.name: filled(codec.field_types(kind)[field.name]) for field in fields})
    if get_origin(kind) is tuple:
        return (filled(get_args(kind)[0]),)
    if get_origin(kind) in (dict, Mapping):
        return {"key": filled(get_args(kind)[1])}
    return (
        list(kind)[-2] if issubclass(kind, Enum) else {str: "é", bytes: b"\xff", int: 7, float: 0.5, bool: True}[kind]
    )


@pytest.mark.parametrize("only_required", [False, True])
@pytest.mark.parametrize(
    ("module", "kind"), [(module, kind) for module, kinds in ON_THE_WIRE.items() for kind in kinds]
)
def test_every_field_survives_the_wire(module, kind, only_required):
    value, message = filled(kind, only_required=only_required), getattr(module, kind.__name__)
    assert from_wire(kind, message.FromString(to_wire(message, value).SerializeToString())) == value


def test_unset_field_without_a_default_arrives_as_none():
    chunk = status.LogChunk("a", None, 0, b"")
    assert from_wire(status.LogChunk, to_wire(job_pb2.LogChunk, chunk)) == chunk


def test_live_job_and_its_secrets_survive_a_reopened_database(tmp_path):
    job = dataclasses.replace(filled(Job), state=status.JobState.RUNNING)
    Store(tmp_path / "db").save([filled(NodeRecord)], [Submitted(job, {"KEY": "canary"})])
    reopened = Store(tmp_path / "db")
    assert (reopened.nodes(), reopened.live_jobs()) == ([filled(NodeRecord)], [Submitted(job, {"KEY": "canary"})])
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}


def test_ended_jobs_secrets_leave_the_database(tmp_path):
    store, job = Store(tmp_path / "db"), Job("id", "request", "me", filled(JobSpec), 0)
    store.save([], [Submitted(job, {"KEY": "canary"})])
    job.cancel("me", now=1)
    store.save([], [Submitted(job, {"KEY": "canary"})])
    store.close()
    assert not any(b"canary" in path.read_bytes() for path in tmp_path.iterdir())


FORMAT_1_NODE = '{"name":"a","address":"10.0.0.1","millicpus":8000,"memory_bytes":64,"gpus":[]}'
FORMAT_1_JOB = """{"id":"j","request_id":"r","user":"me","submitted_at":1,"state":"running",
 "spec":{"name":"n","groups":[{"command":["true"],"shape":{}}],"code":{"in_place":"/code"}},
 "attempt":{"id":"x","number":1,"master_address":"10.0.0.1","goal":3,"reports":{},"bundles":[
  {"index":0,"node":"a","gpus":[],"gpu_uuids":[],"millicpus":1,"memory_bytes":1,"first_rank":0,"workers":1}]}}"""


def test_database_of_format_1_opens_whole(tmp_path):
    with sqlite3.connect(tmp_path / "db") as old:
        old.executescript(MIGRATIONS[0] + "PRAGMA user_version = 1;")
        old.execute("INSERT INTO nodes VALUES ('a', ?)", (FORMAT_1_NODE,))
        old.execute("INSERT INTO jobs VALUES (1, 'j', 'r', 'n', 0, ?, ?)", (FORMAT_1_JOB, '{"KEY":"canary"}'))
    store = Store(tmp_path / "db")
    assert store.nodes() == [NodeRecord(node.Inventory("a", "10.0.0.1", 8000, 64))]
    [entry] = store.live_jobs()
    assert (entry.job.state, entry.job.attempt.launched, entry.secrets) == ("running", True, {"KEY": "canary"})


def test_database_of_a_later_release_is_refused_untouched(tmp_path):
    Store(tmp_path / "db").close()
    later = sqlite3.connect(tmp_path / "db")
    later.execute("PRAGMA user_version = 99")
    with pytest.raises(RefusedError, match="has format 99"):
        Store(tmp_path / "db")
    assert later.execute("PRAGMA user_version").fetchone() == (99,)
