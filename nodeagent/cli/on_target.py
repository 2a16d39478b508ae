"""The commands as they run on KubeRay or DGX Cloud. Each takes the target, and the flags that were typed."""

import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import click

from nodeagent.backends import relay
from nodeagent.backends.describe import drafted, from_draft
from nodeagent.backends.executor import Executor, RayStatus, not_found
from nodeagent.backends.targets import Target
from nodeagent.backends.work import Kind, Work, is_name
from nodeagent.cli.common import one_line, print_json, print_table, printable, say
from nodeagent.client.client import read_states
from nodeagent.errors import NodeagentError, NotFoundError, RefusedError
from nodeagent.model.options import as_flag, read_layer
from nodeagent.model.status import JobState


def run(target: Target, command: Sequence[str] = (), dry_run: bool = False, **flags: Any) -> int:
    executor, work = _job(target, command, flags, dry_run)
    if dry_run:
        return _rehearse(executor, work)
    job = executor.start(work)
    try:
        _await_start(executor, job)
        try:
            _show_logs(executor, job, follow=True)
        except NodeagentError as error:  # The job is more than its logs.
            say(f"the logs are incomplete: {error.message}")
        return _wait(executor, job)
    except KeyboardInterrupt:
        _stop(executor, job)
        raise


def submit(target: Target, command: Sequence[str] = (), dry_run: bool = False, **flags: Any) -> int:
    executor, work = _job(target, command, flags, dry_run)
    if dry_run:
        return _rehearse(executor, work)
    click.echo(executor.start(work).id)
    return 0


def jobs(
    target: Target,
    ended_too: bool = False,
    user: str | None = None,
    state: Sequence[str] = (),
    name: str = "*",
    as_json: bool = False,
) -> None:
    states = read_states(state) or [each for each in JobState if ended_too or not each.ended]
    everything = target.executor().list_all()
    found = [job for job in everything if job.state in states and user in (None, job.user) and fnmatch(job.name, name)]
    if as_json:
        print_json(found)
    else:
        rows = [[job.id, job.name, job.kind, job.user, job.state, job.reason] for job in found]
        print_table(["ID", "NAME", "KIND", "USER", "STATE", "REASON"], rows)


def status(target: Target, job: str, as_json: bool = False) -> None:
    found = _find(target.executor(), job)
    if as_json:
        failure = {"rank": None, "node": None, "exit_code": found.exit_code} if found.state == "failed" else None
        print_json(vars(found) | {"workers": [], "failure": failure})
        return
    submitted = found.submitted_at and time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(found.submitted_at))
    facts = {"user": found.user, "submitted": submitted, "attempt": found.attempt, "exit code": found.exit_code}
    lines = [f"{found.kind} {found.id} ({found.name}): {found.state}", found.reason, ""]
    lines += [f"{name:<11}{value}" for name, value in facts.items() if value is not None]
    click.echo(printable("\n".join(lines)))


def logs(target: Target, job: str, follow: bool = False) -> None:
    executor = target.executor()
    _show_logs(executor, _find(executor, job), follow)


def wait(target: Target, names: Sequence[str]) -> int:
    executor = target.executor()
    codes = [_wait(executor, job) for job in [_find(executor, name) for name in names]]
    return next(filter(None, codes), 0)


def cancel(target: Target, names: Sequence[str], and_wait: bool = False) -> None:
    """It always waits."""
    executor = target.executor()
    for job in [_find(executor, name) for name in names]:  # All first, so that a mistyped name cancels nothing.
        if job.state.ended:
            say(f"{job.kind} {job.name} has already ended")
        else:
            _stop(executor, job)


def ray_start(target: Target, name: str, **flags: Any) -> int:
    if target.kind == "kuberay" and "time" in flags:
        raise RefusedError(f"the kuberay target {target.name} cannot honour --time for a cluster", "leave out --time")
    executor, work = _describe(target.executor(), (), flags | {"name": name})
    cluster = executor.start(work)
    try:
        cluster = _await_start(executor, cluster)
    except KeyboardInterrupt:
        _stop(executor, cluster)
        raise
    if cluster.state is not JobState.RUNNING:
        _show_logs(executor, cluster, follow=False, err=True)
        return _wait(executor, cluster) or 1
    say(f'for Ray\'s own tools: eval "$(nodeagent ray env {name} --target {shlex.quote(target.name)})"')
    click.echo(cluster.id)
    return 0


def ray_stop(target: Target, name: str) -> None:
    executor = target.executor()
    executor.stop(Kind.CLUSTER, _find(executor, name, [Kind.CLUSTER]).name)
    say(f"the cluster {name} is down")


def ray_env(target: Target, name: str | None = None, as_json: bool = False) -> None:
    if name is None:
        raise RefusedError(f"the target {target.name} has no queue for Ray's tools", "name a cluster")
    executor = target.executor()
    if (cluster := _find(executor, name, [Kind.CLUSTER])).state is not JobState.RUNNING:
        raise RefusedError(f"the cluster {name} is {cluster.state}: {cluster.reason}")
    token = executor.token(Kind.CLUSTER, cluster.name)
    pid, url = relay.start(target.name, cluster.name)
    say(f"process {pid} forwards {url} to the dashboard, until the cluster ends")
    variables = {"RAY_ADDRESS": url, "RAY_API_SERVER_ADDRESS": url}
    variables |= {"RAY_AUTH_MODE": "token" if token else "disabled", "RAY_AUTH_TOKEN": token or ""}
    if as_json:
        print_json(variables)
    else:
        click.echo("\n".join(f"export {key}={shlex.quote(value)}" for key, value in variables.items()))


def _job(target: Target, command: Sequence[str], flags: Mapping[str, Any], dry_run: bool) -> tuple[Executor, Work]:
    if not command:
        raise RefusedError("there is no command to run", f"nodeagent run --target {target.name} -- python train.py")
    return _describe(target.executor(with_secrets=not dry_run), command, flags)


def _describe(executor: Executor, command: Sequence[str], flags: Mapping[str, Any]) -> tuple[Executor, Work]:
    layer = read_layer(flags, as_flag)
    job = drafted(command, Path(), layer)
    for warning in job.warnings:
        say(f"warning: {warning}")
    # A bundle is a pod, wherever the backend puts it.
    nodes = layer.get("nodes", layer.get("workers", 1 if "gpus" in layer else None))
    gpus = layer.get("gpus_per_node", layer.get("gpus_per_worker", layer.get("gpus")))
    if (nodes, gpus) != (None, None):
        executor = executor.resized(nodes=nodes, gpus_per_node=gpus)
    return executor, from_draft(layer["name"] if "name" in layer else _unique(job.spec.name), job)


def _unique(name: str) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:20].strip("-")
    return f"{stem or 'job'}-{os.urandom(3).hex()}"


def _rehearse(executor: Executor, work: Work) -> int:
    print_json(executor.plan(work))
    return 0


def _find(executor: Executor, word: str, kinds: Sequence[Kind] = tuple(Kind)) -> RayStatus:
    """By name, or else by id."""
    for kind in kinds if is_name(word) else ():
        with suppress(NotFoundError):
            return executor.status(kind, word)
    for job in executor.list_all():
        if job.id == word and job.kind in kinds:
            return job
    raise not_found(kinds[0], printable(word[:140]))


def _await_start(executor: Executor, job: RayStatus) -> RayStatus:
    said = None
    for now in executor.watch(job.kind, job.name):
        if now.state.ended:
            break
        if now.reason != said:
            say(one_line(f"{job.kind} {job.name}: {(said := now.reason)}"))
        if now.state is JobState.RUNNING:
            break
    return now


def _show_logs(executor: Executor, job: RayStatus, follow: bool, err: bool = False) -> None:
    for piece in executor.logs(job.kind, job.name, follow):
        click.echo(piece, nl=False, err=err, color=True)


def _wait(executor: Executor, job: RayStatus) -> int:
    *_, last = executor.watch(job.kind, job.name)
    say(f"{job.kind} {job.name} {last.state}" + (f": {last.reason}" if last.state is JobState.FAILED else ""))
    return last.exit_code or 0


def _stop(executor: Executor, job: RayStatus) -> None:
    say(f"cancelling {job.kind} {job.name}")
    executor.stop(job.kind, job.name)
