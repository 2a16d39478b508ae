import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

from nodeagent.gpus.sampler import MAX_STUCK_CHILDREN
from nodeagent.gpus.simulated import SimulatedReader, Simulation
from tests.support.nvml import DRIVER_MISMATCH
from tests.support.waiting import until

SIMULATION = Simulation(1, 2, "a100")
AGENT = "import asyncio; from nodeagent.gpus.sampler import Sampler; asyncio.run(Sampler(None, '').sample())"


def children():
    """The pids of this process's live sampler children."""
    pids = []
    for process in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if "nodeagent.gpus.child" in process.cmdline():
                pids.append(process.pid)
    return pids


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_simulated_node_sampled_twice_uses_one_child_in_a_session_of_its_own(run, new_sampler):
    sampler = new_sampler(SIMULATION, "sim-0")
    assert run(sampler.sample()) == SimulatedReader(SIMULATION, "sim-0").read()
    (child,) = children()
    run(sampler.sample())
    assert children() == [child]
    assert os.getsid(child) == child


def test_agent_sampling_real_gpus_never_imports_pynvml(host):
    subprocess.run([sys.executable, "-c", f"{AGENT}; import sys; sys.exit('pynvml' in sys.modules)"], check=True)


def test_child_started_in_a_folder_with_a_pynvml_of_its_own_ignores_it(host, sample, tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    assert sample().error is None


def test_library_printing_on_stdout_corrupts_neither_samples_nor_our_output(host, sample, capfd):
    host.set(noisy=True)
    assert [len(sample().gpus), len(sample().gpus)] == [2, 2]
    assert capfd.readouterr().out == ""


def test_stream_of_samples_follows_the_host_and_ends_on_close(host, run, new_sampler):
    sampler = new_sampler(interval=0.01)

    async def counts():
        seen = []
        async for sample in sampler.samples():
            seen.append(len(sample.gpus))
            host.set(3)
            if len(seen) == 2:
                await sampler.close()
        return seen

    assert run(counts()) == [2, 3]


def test_stream_with_a_long_interval_starts_at_once_and_close_cuts_the_wait(run, new_sampler):
    sampler = new_sampler(SIMULATION, interval=3600)

    async def scenario():
        stream = sampler.samples()
        first = await anext(stream)
        second, _ = await asyncio.gather(anext(stream, None), sampler.close())
        return len(first.gpus), second

    assert run(scenario()) == (2, None)


def test_concurrent_callers_one_of_them_cancelled_still_share_a_sample(host, run, new_sampler):
    host.set(hang=True)
    sampler = new_sampler()

    async def scenario():
        impatient, *others = [asyncio.create_task(sampler.sample()) for _ in range(3)]
        await asyncio.to_thread(until, host.hung_pids)
        impatient.cancel()
        host.set()
        return await asyncio.gather(*others)

    first, second = run(scenario())
    assert first is second
    assert len(first.gpus) == 2


def test_caller_arriving_during_a_sample_gets_a_later_one(host, run, new_sampler):
    host.set(hang=True)
    sampler = new_sampler()

    async def scenario():
        early = asyncio.create_task(sampler.sample())
        await asyncio.to_thread(until, host.hung_pids)
        late = [asyncio.create_task(sampler.sample()) for _ in range(2)]
        host.set()
        return await asyncio.gather(early, *late)

    early, late, also_late = run(scenario())
    assert early is not late
    assert late is also_late


def test_child_hanging_past_the_deadline_is_killed_and_a_later_sample_recovers(host, run, new_sampler):
    host.set(hang=True)
    sampler = new_sampler(deadline=1)
    assert "did not answer within 1 s" in run(sampler.sample()).error
    until(lambda: not children())
    host.set()
    until(lambda: run(sampler.sample()).gpus)


def test_children_that_survive_the_kill_do_not_pile_up_and_sampling_resumes(host, run, new_sampler, monkeypatch):
    monkeypatch.setattr(asyncio.subprocess.Process, "kill", lambda process: None)  # As in uninterruptible sleep.
    host.set(hang=True)
    sampler = new_sampler(deadline=1)
    until(lambda: "cannot be killed" in run(sampler.sample()).error)
    assert "drain, then reboot" in run(sampler.sample()).error
    assert len(children()) == MAX_STUCK_CHILDREN
    host.set()
    until(lambda: run(sampler.sample()).gpus)
    until(lambda: len(children()) == 1)


def test_child_killed_during_a_sample_is_reported_once_and_replaced(host, run, new_sampler):
    host.set(hang=True)
    sampler = new_sampler()

    async def scenario():
        caller = asyncio.create_task(sampler.sample())
        (child,) = await asyncio.to_thread(until, host.hung_pids)
        os.kill(child, signal.SIGKILL)
        host.set()
        return await caller, await sampler.sample()

    first, second = run(scenario())
    assert "died of signal 9" in first.error
    assert len(second.gpus) == 2


def test_child_killed_between_samples_is_replaced_at_once_and_without_an_error(host, watch):
    watched = watch()
    (child,) = children()
    os.kill(child, signal.SIGKILL)
    assert len(watched.next_sample().gpus) == 2


def test_child_that_cannot_be_started_is_an_error_and_not_an_exception(sample, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "deleted-python"))
    assert "deleted-python" in sample().error


def test_child_holding_a_mismatched_library_is_not_kept(host, sample):
    host.set(init_error=DRIVER_MISMATCH)
    assert sample().error
    until(lambda: not children())


def test_close_during_a_hang_answers_the_caller_and_leaves_no_child(host, run, new_sampler):
    host.set(hang=True)
    sampler = new_sampler()

    async def scenario():
        caller = asyncio.create_task(sampler.sample())
        await asyncio.to_thread(until, host.hung_pids)
        await sampler.close()
        return await caller, await sampler.sample()

    assert all("closed" in sample.error for sample in run(scenario()))
    until(lambda: not children())


def test_agent_killed_while_its_child_hangs_takes_the_child_with_it(host):
    host.set(hang=True)
    with subprocess.Popen([sys.executable, "-c", AGENT]) as agent:
        child = until(host.hung_pids).pop()
        agent.kill()
    until(lambda: is_gone(child))
