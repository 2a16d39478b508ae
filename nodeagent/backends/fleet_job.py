"""Work, as a job for a fleet."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from nodeagent.backends import scripts
from nodeagent.backends.describe import folder_or_empty
from nodeagent.backends.runtime_env import EXCLUDED
from nodeagent.backends.work import Kind, Work
from nodeagent.client.client import Client
from nodeagent.client.defaults import project_defaults, user_defaults
from nodeagent.client.draft import Draft, draft
from nodeagent.model.spec import LastingCluster, Setup


@contextmanager
def fleet_job(work: Work, layer: Mapping[str, Any], client: Client | None = None) -> Iterator[Draft]:
    """With the job flags in `layer`, and with the defaults of the client's fleet."""
    flags = {**layer, "name": work.name, "ray": True, "shell": True}
    command, cluster = ([work.command], None) if work.kind is Kind.JOB else ([], LastingCluster())
    with folder_or_empty(work.folder) as cwd:
        job = client._sender.draft(command, cwd, flags, cluster) if client else draft(command, cwd, flags, {}, cluster)
        yield _fitted(job, work, cwd)


def _fitted(job: Draft, work: Work, cwd: Path) -> Draft:
    """With what no job flag can say."""
    spec = job.spec
    if "setup" in {**user_defaults(), **project_defaults(cwd)} or spec.setup is None:
        spec = replace(spec, setup=Setup(work.setup) if work.setup else None)
    elif work.setup:  # The fleet's own default, which `work` cannot know of, goes first.
        spec = replace(spec, setup=Setup(scripts.in_turn([spec.setup.text, work.setup])))
    if work.runtime_env:
        spec = replace(spec, groups=(replace(spec.group, command=("bash", "-c", work.script)),))
    if (code := job.selection) and work.selection:
        excluded = {name for name, why in work.selection.skipped.items() if why == EXCLUDED}
        files = {name: size for name, size in code.files.items() if name not in excluded}
        job = replace(job, selection=replace(code, files=files))
    return replace(job, spec=spec)
