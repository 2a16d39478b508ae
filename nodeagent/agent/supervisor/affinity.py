"""Which CPUs a process is bound to: those near its GPUs, unless that would leave it fewer than the job was granted."""

import os
import re
from collections.abc import Mapping, Sequence

from nodeagent.agent.assignment import Assignment
from nodeagent.model.attempt import Bundle

_SWITCH = "NODEAGENT_BIND"  # 0 turns binding off. 1 turns it on where the GPUs are simulated.


def for_worker(assignment: Assignment, bundle: Bundle, rank: int, env: Mapping[str, str]) -> set[int]:
    has_its_own = bundle.workers == len(bundle.gpu_uuids)
    return near(assignment, [bundle.gpu_uuids[rank - bundle.first_rank]] if has_its_own else bundle.gpu_uuids, env)


def near(assignment: Assignment, uuids: Sequence[str], env: Mapping[str, str]) -> set[int]:
    """Empty for a process that is to be left unbound."""
    node, launch = assignment.node, assignment.launch
    if env.get(_SWITCH, "0" if node.simulated else "1") == "0":
        return set()
    allowed = os.sched_getaffinity(0)
    nearby = {uuid: _parse(node.gpu_cpus.get(uuid, "")) & allowed for uuid in launch.gpus}
    if not all(nearby[uuid] for uuid in uuids):
        return set()
    cpus = {cpu for uuid in uuids for cpu in nearby[uuid]}
    # The workers of the job's other GPUs on this socket would be bound to the same CPUs, so their shares count too.
    millicpus = sum(
        bundle.millicpus // len(bundle.gpu_uuids)
        for bundle in launch.bundles
        for uuid in bundle.gpu_uuids
        if nearby[uuid] and nearby[uuid] <= cpus
    )
    return cpus if cpus != allowed and len(cpus) * 1000 >= millicpus else set()


def _parse(cpu_list: str) -> set[int]:
    """Of "0-55,112-167"."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", cpu_list)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}
