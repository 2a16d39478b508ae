"""Workers run on the CPUs near their GPUs. The GPUs are the NVML stand-in's, and the CPUs are real."""

import json
import os

import pytest

from tests.support.nvml import wiring

ONE, OTHER = BOTH = sorted(os.sched_getaffinity(0))[:2]
SHOW = ["python", "-c", "import os; print(sorted(os.sched_getaffinity(0)))"]


@pytest.fixture
def host(shell, nvml):
    """Brings up a node that may use two CPUs, and has a GPU near each of the given lists."""

    def up(*near):
        nvml.set(len(near), values={gpu: wiring(cpus=cpus) for gpu, cpus in enumerate(near)})
        shell.up(env=nvml.env, preexec_fn=lambda: os.sched_setaffinity(0, BOTH))
        return shell

    return up


def cpus_by_rank(shell, *flags):
    job = shell.submit(*flags, *SHOW)
    with shell.client() as client:
        assert client.wait(job).state == "succeeded"
        chunks = sorted((chunk for chunk in client.logs(job) if chunk.rank is not None), key=lambda chunk: chunk.rank)
    return [json.loads(chunk.data) for chunk in chunks]


@pytest.mark.slow
def test_worker_is_bound_near_its_own_gpu_unless_it_has_both_or_more_cpus_or_opts_out(host):
    shell = host([OTHER, 1000], [ONE])
    assert cpus_by_rank(shell, "--nodes", 1) == [[OTHER], [ONE]]
    assert cpus_by_rank(shell, "--nodes", 1, "--procs-per-node", 1) == [BOTH]
    assert cpus_by_rank(shell, "--gpus", 1, "--cpus", 2) == [BOTH]
    assert cpus_by_rank(shell, "--nodes", 1, "--env", "NODEAGENT_BIND=0") == [BOTH, BOTH]


@pytest.mark.parametrize("near", [([ONE], [ONE]), ([], [1000])], ids=["too few for both", "unknown or not ours"])
def test_workers_are_left_unbound_where_the_nearby_cpus_would_not_do(host, near):
    assert cpus_by_rank(host(*near), "--nodes", 1) == [BOTH, BOTH]


@pytest.mark.slow
def test_ray_task_runs_near_the_nodes_gpus(host, minimal_ray):
    program = "import os, ray; print('on', ray.get(ray.remote(lambda: sorted(os.sched_getaffinity(0))).remote()))"
    result = host([OTHER], [OTHER])("run", "--ray", "--gpus", 1, "--interpreter", minimal_ray, "python", "-c", program)
    assert f"on [{OTHER}]" in result.stdout
