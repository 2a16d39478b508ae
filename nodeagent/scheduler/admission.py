"""Refuses what the fleet could not hold even if it were idle, and says what would fit."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from nodeagent.errors import RefusedError
from nodeagent.model.spec import GroupSpec, JobSpec, Shape
from nodeagent.model.tables import closest
from nodeagent.model.units import counted, format_size, listed
from nodeagent.scheduler.filters import nominal_memory, suits_gpu, suits_node
from nodeagent.scheduler.floor import Floor
from nodeagent.scheduler.hosts import Host
from nodeagent.scheduler.placement import fits, place
from nodeagent.scheduler.request import Demand
from nodeagent.scheduler.view import View
from nodeagent.scheduler.words import describe, describe_all

_NO_GPUS = "--gpus 0 for a job that needs none, or simulated GPUs: nodeagent run --simulate 2x4 ..."


def admit(spec: JobSpec, floor: Floor) -> None:
    demand = Demand.of(spec)
    if fits(demand, floor.whole):
        return
    if not floor.hosts:
        raise RefusedError("no node has joined the fleet", hint="nodeagent agent")
    for number, shape, _ in demand.own:
        if not fits(Demand.of_shapes(shape), floor.whole):
            error = _why_not(shape, floor)
            prefix = f"for the group {spec.groups[number].name}, " if len(spec.groups) > 1 else ""
            raise RefusedError(prefix + error.message, error.hint)
    raise _not_together(spec, demand, floor)


def _why_not(shape: Shape, floor: Floor) -> RefusedError:
    hosts = sorted(floor.hosts.values(), key=lambda host: host.order)
    if shape.gpus != 0 and not any(host.gpus for host in hosts):
        return RefusedError("no node has a GPU that can be used", hint=_NO_GPUS)
    if not (named := [host for host in hosts if suits_node(shape, host.name, host.labels)]):
        return _no_such_node(shape, hosts)
    gpus = [gpu for host in named for gpu in host.gpus]
    if shape.gpus != 0 and not (suited := [gpu for gpu in gpus if suits_gpu(shape, gpu)]):
        kinds = listed(sorted({f"{gpu.model} with {format_size(nominal_memory(gpu))}" for gpu in gpus}) or ["none"], 8)
        return RefusedError(f"no GPU suits {describe(shape)}", hint=f"those that there are: {kinds}")
    if fits(Demand.of_shapes(replace(shape, millicpus=None, memory_bytes=None)), floor.whole):
        return _too_much_per_bundle(shape, floor.whole)
    proviso = " that the job accepts" if len(named) < len(hosts) else ""
    if shape.gpus == 0:
        return _too_large(shape, named, proviso)
    models = Counter(gpu.model for gpu in suited)
    most = max(models, key=models.__getitem__)
    alike = [replace(host, gpus=tuple(gpu for gpu in host.gpus if gpu.model == most)) for host in named]
    return _too_large(shape, alike, " of one model, which a group keeps to" if len(models) > 1 else proviso)


def _no_such_node(shape: Shape, hosts: Sequence[Host]) -> RefusedError:
    labels = {f"{name}={value}" for host in hosts for name, value in host.labels.items()}
    by_name = replace(shape, node_labels=(), excluded_nodes=())
    hint = "nodeagent nodes"
    if not any(suits_node(by_name, host.name, {}) for host in hosts):
        hint = closest(shape.only_nodes[0], [host.name for host in hosts])
    elif unknown := [label for label in shape.node_labels if label not in labels]:
        hint = closest(unknown[0], labels) if labels else "`labels` under [agent] in the nodes' config"
    return RefusedError(f"no node suits {describe(shape)}", hint[:400])


def _not_together(spec: JobSpec, demand: Demand, floor: Floor) -> RefusedError:
    own = [group for group in spec.groups if group.colocate is None]
    if old := sorted(host.name for host in floor.hosts.values() if not host.runs_groups):
        message = f"the job's groups do not fit without {listed(old)}, whose agents are too old to run several"
        return RefusedError(message, hint="upgrade them, which stops no job")
    for guest in (group for group in spec.groups if group.colocate and _would_fit(own, spec, floor)):
        if not _would_fit([*own, guest], spec, floor):
            message = f"the group {guest.name}, {describe(guest.shape)}, cannot be cut from {guest.colocate}'s bundles"
            theirs = next(describe(host.shape) for host in own if host.name == guest.colocate)
            return RefusedError(message, hint=f"bundles that are no larger, and no more GPUs in all, than its {theirs}")
    gpus = counted(sum(len(host.gpus) for host in floor.hosts.values()), "GPU")
    has = f"it has {counted(len(floor.hosts), 'node')} and {gpus}"
    return RefusedError(f"the fleet cannot hold {describe_all(demand)} at once; {has}", "smaller groups, or `colocate`")


def _would_fit(groups: Sequence[GroupSpec], spec: JobSpec, floor: Floor) -> bool:
    return fits(Demand.of(replace(spec, groups=tuple(groups))), floor.whole)


def _too_large(shape: Shape, idle: Sequence[Host], proviso: str) -> RefusedError:
    largest = max(idle, key=lambda host: len(host.gpus))
    most = len(largest.gpus)
    if shape.gpus and shape.gpus > most:
        message = f"no node can hold a bundle of {counted(shape.gpus, 'GPU')}; the largest, {largest.name}, has {most}"
    else:
        gpus = counted(sum(len(host.gpus) for host in idle), "GPU")
        message = f"the fleet cannot hold {describe(shape)}; it has {counted(len(idle), 'node')} and {gpus}"
    return RefusedError(message + proviso, hint=_nearest(shape, idle))


def _nearest(shape: Shape, idle: Sequence[Host]) -> str:
    """The flags for a shape that fits, with as many of the GPUs that were asked for as can be had."""
    sizes = sorted((len(host.gpus) for host in idle), reverse=True)
    if shape.gpus is None:
        return f"--nodes {sum(size > 0 for size in sizes)}"
    if shape.gpus == 0:
        bundles = len(idle) if shape.spread else sum(max(host.millicpus // 1000, 1) for host in idle)
        return f"--nodes {bundles} --gpus-per-node 0" if shape.spread else f"--workers {bundles} --gpus-per-worker 0"
    if not shape.spread and shape.gpus <= sizes[0]:
        return f"--workers {sum(size // shape.gpus for size in sizes)} --gpus-per-worker {shape.gpus}"
    wanted = shape.bundles * shape.gpus
    layouts = [(nodes, min(size, wanted // nodes)) for nodes, size in enumerate(sizes, start=1)]
    nodes, gpus = max(layouts, key=lambda layout: layout[0] * layout[1])
    return f"--nodes {nodes} --gpus-per-node {gpus}"


def _too_much_per_bundle(shape: Shape, idle: View) -> RefusedError:
    bundles = place(Demand.of_shapes(replace(shape, millicpus=None, memory_bytes=None)), idle) or ()
    sharing = {node: sum(bundle.node == node for bundle in bundles) for node in {bundle.node for bundle in bundles}}
    millicpus = min(idle.hosts[node].millicpus // count for node, count in sharing.items())
    mebibytes = min(idle.hosts[node].memory_bytes // count for node, count in sharing.items()) >> 20
    flags = [f"--cpus {millicpus / 1000:g}"] if (shape.millicpus or 0) > millicpus else []
    memory = f"{mebibytes >> 10}G" if mebibytes >= 4096 else f"{mebibytes}M"
    flags += [f"--memory {memory}"] if (shape.memory_bytes or 0) > mebibytes << 20 else []
    return RefusedError(
        f"the fleet cannot hold {describe(shape)}; each bundle can have "
        f"{counted(millicpus / 1000, 'CPU')} and {format_size(mebibytes << 20)} of memory",
        hint=" ".join(flags),
    )
