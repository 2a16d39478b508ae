"""A quick set of the simulator's schedules, and proof that it would notice."""

import inspect
import os
import subprocess
import sys
import textwrap

import pytest

from nodeagent.agent.core import Core as AgentCore
from nodeagent.coordinator import books, retries
from nodeagent.coordinator.books import Books
from nodeagent.coordinator.chains import Chains
from nodeagent.coordinator.job import Job
from nodeagent.scheduler.floor import Floor
from tests.simulator.world import run

pytestmark = pytest.mark.slow

QUICK_SET = 600

# Where, the right code, the wrong code, and what the simulator must say.
BUGS = {
    "placement overlooks what it has handed out": (
        (Floor, "free"),
        ("free = free.minus(holding.parts[node])", "pass"),
        "is given to two attempts",
    ),
    "a gang starts when its first node is ready": (
        (Job, "_move_on"),
        ("attempt.all_reached(Phase.PREPARED)", "attempt.first.phase is Phase.PREPARED"),
        "started before it was whole",
    ),
    "a gang ends when its first node has": (
        (Job, "advance"),
        ("if attempt.is_over_everywhere:", "if attempt.first.phase is Phase.ENDED:"),
        "some of its gang ran on",
    ),
    "silence counts as death": (
        (Job, "advance"),
        ("not attempt.launched and gone", "gone"),
        "for no reason",
    ),
    "a job with no reachable worker is retried": (
        (Job, "_can_do_without_word"),
        ("self.spec.lease is None and any(map(attempt.has_ended_on, attempt.nodes))", "True"),
        "was not dead|beside its retry",
    ),
    "a leased job's retry does not wait for the grace": (
        (books, "certain_death"),
        ("spec.lease + spec.grace", "spec.lease"),
        "was not dead|beside its retry",
    ),
    "an agent drops a result that was not acknowledged": (
        (AgentCore, "_on_desired"),
        ("in desired.acknowledged", "in list(self._attempts)"),
        "never came to rest|never ended|for no reason",
    ),
    "a job that is cancelled in the queue is not saved": (
        (Books, "changing"),
        (
            "[e.SaveJob(job.id), e.Announce(job.id)]",
            "[e.SaveJob(job.id)] if job.attempt or not job.state.ended else []",
        ),
        "never ended|cancel was lost",
    ),
    "what is left on a node that was written off is never stopped": (
        (Books, "_release"),
        ("node.condemn(attempt.id)", "pass"),
        "leaked",
    ),
    "an agent obeys a desired state that comes late": (
        (AgentCore, "_on_desired"),
        ("if stale or desired.session not in", "if desired.session not in"),
        "leaked|twice|no reason",
    ),
    "an agent forgets its quarantines when it restarts": (
        (AgentCore, "handle"),
        ("effects.insert(0, e.SaveGpus(record))", "pass"),
        "quarantined GPU",
    ),
    "preemption spends a retry": (
        (retries, "backoff"),
        (" if not attempt.preempted", ""),
        "with retries left",
    ),
    "any job may be preempted": (
        (Floor, "yields_to"),
        ("holding.request.preemptible and ", ""),
        "had not allowed it",
    ),
    "a chain goes on after a failure": (
        (Chains, "end"),
        ("name in waiting.spec.after and", "False and"),
        "had not succeeded",
    ),
    "a job does not wait for its predecessor": (
        (Job, "may_start"),
        (" and not self.awaits", ""),
        "overtook its predecessor",
    ),
}


def run_quick_set():
    for seed in range(QUICK_SET):
        try:
            run(seed)
        except Exception as error:
            error.add_note(f"to replay it: python -m tests.simulator --replay {seed}")
            raise


def test_promises_hold_through_the_quick_set():
    run_quick_set()


def test_seed_replays_exactly_in_another_process():
    command = [sys.executable, "-m", "tests.simulator", "--replay", "7"]
    first, second = (subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": n}) for n in "12")
    assert first == second
    assert first.count(b"\n") > 50


@pytest.mark.parametrize(("place", "change", "complaint"), BUGS.values(), ids=BUGS)
@pytest.mark.long
def test_planted_bug_is_caught(monkeypatch, place, change, complaint):
    member = getattr(*place)
    function = inspect.unwrap(getattr(member, "fget", member))
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(change[0]) == 1
    exec(source.replace(*change), function.__globals__, planted := {})
    monkeypatch.setattr(*place, planted[function.__name__])
    with pytest.raises(AssertionError, match=complaint):
        run_quick_set()
