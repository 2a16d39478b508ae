"""What the agent makes of a report that a job's user may have written."""

import json
import os
from dataclasses import replace

import pytest

from nodeagent.agent.vetting import Remit, parse
from nodeagent.model.attempt import Phase, Report, WorkerReport
from nodeagent.model.node import Piece
from nodeagent.model.status import Failure
from tests.cores.test_formats import filled

KNOWN = Report("mine", gpu_uuids=("GPU-2",), job_id="j1", user="alice")
REMIT = Remit("alice", os.getuid(), "node-1", gpus=(2,), ranks=(4,), output_dir="/outputs/j1")


def vet(**fields):
    return REMIT.vet(json.dumps({"attempt_id": "mine", **fields}).encode(), KNOWN)


def test_report_speaks_only_of_its_own_attempt_gpus_ranks_and_node():
    report = vet(
        attempt_id="other",
        job_id="j2",
        user="bob",
        gpu_uuids=["GPU-0"],
        output_dir="/etc",
        phase=5,
        workers=[{"rank": 0, "pid": 1}, {"rank": 4, "pid": 9}],
        failure={"node": "node-2", "message": "m", "code": "gpu_fault", "rank": 0, "gpus": [0, 2]},
    )
    assert report == Report(
        attempt_id="mine",
        job_id="j1",
        user="alice",
        gpu_uuids=("GPU-2",),
        output_dir="/outputs/j1",
        phase=Phase.ENDED,
        workers=(WorkerReport(4, 9),),
        failure=Failure("node-1", "m", "failed", gpus=(2,)),
    )


@pytest.mark.parametrize(
    "fields",
    [
        *({"phase": None}, {"phase": 9}, {"port": "80"}, {"port": 1 << 31}, {"progress": 5}, {"progress": "\ud800"}),
        *({"workers": None}, {"workers": [None]}, {"workers": 3}, {"failure": {}}, {"kept_until": float("nan")}),
    ],
    ids=ascii,
)
def test_report_that_could_not_be_sent_on_is_refused(fields):
    with pytest.raises(ValueError):  # noqa: PT011
        vet(**fields)


@pytest.mark.parametrize("kind", [Report, Piece])
def test_every_field_of_an_honest_message_gets_through(kind):
    message = replace(filled(kind), data=b"") if kind is Piece else filled(kind)
    assert parse(kind, json.dumps(message, default=lambda value: None if value == b"" else vars(value))) == message


def test_text_that_is_no_report_is_refused():
    for text in (b"", b"null", b"7", b"\xff", b"[" * 100_000):
        with pytest.raises(ValueError):  # noqa: PT011
            REMIT.vet(text, KNOWN)


def test_result_file_is_read_only_if_it_is_plain_and_only_so_far(tmp_path):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 1 << 30)
    assert len(REMIT.read(tmp_path / "huge")) == 2 << 20
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("huge")
    for name in ("pipe", "link"):
        with pytest.raises(ValueError, match="not a file of alice's"):
            REMIT.read(tmp_path / name)
