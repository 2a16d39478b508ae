"""`python -m benchmarks`. Its figures are not judged here."""

import re
import shutil
import sys
from subprocess import run

import pytest

from benchmarks.harness import Bench, Missing, Row, faster, report, under, within
from tests.support import seal, wheels


def test_sides_take_turns_after_a_warm_up_and_a_missing_peer_is_named(tmp_path):
    clock = iter(range(100))

    def absent():
        raise Missing("srun")

    samples = Bench(tmp_path, None).turns({"ours": clock.__next__, "theirs": absent, "other": clock.__next__}, rounds=2)
    assert samples == {"ours": [2, 5], "theirs": "srun", "other": [3, 4]}
    assert re.search(r"theirs +missing: srun\n.*\n.*not judged", report.describe(Row("work", samples, faster(2))))


@pytest.mark.parametrize(
    ("target", "is_met"),
    [(faster(2), True), (faster(3), False), (within(0.3), False), (under(2), True), (under(1), False)],
)
def test_target_is_held_against_the_medians(target, is_met):
    assert Row("work", {"ours": [1, 2, 90], "theirs": [0.1, 5, 6]}, target).is_met is is_met


@pytest.mark.slow
@pytest.mark.skipif(not seal.is_sealed(), reason="needs a namespace")
@pytest.mark.long
def test_command_runs_a_work():
    command = [sys.executable, "-m", "benchmarks", "launch", "--rounds", "1"]
    done = run(command, cwd=wheels.REPO, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Client.submit +[\d.]+ s", done.stdout)
    assert ("missing: " in done.stdout) is not bool(shutil.which("srun"))
