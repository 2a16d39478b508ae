"""Gets a node ready for an attempt: code, venvs, set-up script. It runs in a fork, so that a stop can kill it."""

import json
import os
import shutil
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.agent.assignment import Assignment, Places
from nodeagent.agent.supervisor import code, provision, ray_node, setup, stacks, variables
from nodeagent.agent.supervisor.confinement import Confinement
from nodeagent.agent.supervisor.reactor import Reactor
from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.home import user_name
from nodeagent.model import codec
from nodeagent.model.resolution import as_text, by_group
from nodeagent.model.status import Failure
from nodeagent.statedir import write_atomically
from nodeagent.venvs.cache import Venv

LISTING_FILE = "listing.json"
_EXIT_REFUSED = 2


@dataclass(frozen=True)
class Prepared:
    envs: tuple[Mapping[str, str], ...] = field(repr=False)  # For each of `Launch.groups`.
    venv_built: bool
    ray: ray_node.InstalledRay | None = None


@dataclass(frozen=True)
class Update:
    """One line from the fork. The last has either `prepared` or `failure`."""

    progress: str | None = None
    resolution: str | None = None
    prepared: Prepared | None = None
    failure: Failure | None = None


def fork(
    reactor: Reactor,
    assignment: Assignment,
    confinement: Confinement,
    snapshot_fd: int | None,
    resolution: str | None,
    log_fd: int,
) -> int:
    """Returns the pipe that its updates arrive on. The snapshot is the fork's from now on.

    If `resolution` lacks some that this node waits for, the fork only does its own resolving, and prepares nothing.
    """
    reader, writer = os.pipe()

    def work() -> None:
        with open(writer, "w") as pipe:

            def tell(update: Update) -> None:
                print(codec.dumps(update), file=pipe, flush=True)

            _Preparer(assignment, confinement, log_fd, tell).run(snapshot_fd, resolution)

    reactor.fork(work)
    os.close(writer)
    if snapshot_fd is not None:
        os.close(snapshot_fd)
    return reader


class _Preparer:
    def __init__(
        self, assignment: Assignment, confinement: Confinement, log_fd: int, tell: Callable[[Update], None]
    ) -> None:
        self._assignment, self._confinement, self._log_fd, self._tell = assignment, confinement, log_fd, tell
        self._spec = assignment.launch.spec
        self._failure_code = "code_failed"  # Names the step that is under way.

    def run(self, snapshot_fd: int | None, resolution: str | None) -> None:
        try:
            self._tell(Update(prepared=self._prepare(snapshot_fd, resolution)))
        except NodeagentError as error:
            exit_code = _EXIT_REFUSED if isinstance(error, RefusedError) else None
            self._fail(error.message, error.hint, exit_code)
        except OSError as error:
            self._fail(f"the job cannot be prepared: {error}")

    def _fail(self, message: str, hint: str | None = None, exit_code: int | None = None) -> None:
        node = self._assignment.node.name
        self._tell(Update(failure=Failure(node, message, self._failure_code, exit_code=exit_code, hint=hint)))

    def _prepare(self, snapshot_fd: int | None, resolution: str | None) -> Prepared:
        assignment = self._assignment
        if snapshot_fd is not None:
            code.unpack(snapshot_fd, assignment.code)
        elif not assignment.workdir.is_dir():
            raise RefusedError(f"there is no folder {assignment.workdir}", hint="without --in-place, to ship the code")
        resolutions, (ours, awaited) = by_group(resolution), provision.unlocked(assignment.launch)
        if not assignment.launch.is_prefetch and not assignment.workspace.places.exists():
            self._lay_out_folders()
        self._failure_code = "build_failed"
        source = provision.Provision(assignment, self._progress)
        for group in sorted(ours):
            resolutions[group] = resolutions.get(group) or source.resolve(group)
            self._tell(Update(resolution=as_text({each: resolutions[each] for each in ours & resolutions.keys()})))
        if not awaited <= resolutions.keys():
            return Prepared((), venv_built=False)
        venvs = source.provide(resolutions)
        built = any(venv.built for venv in venvs.values())
        if assignment.launch.is_prefetch:
            return Prepared((), built)
        for venv in venvs.values():
            assignment.node.job_cache(venv.key).mkdir(parents=True, exist_ok=True)

        self._failure_code = "setup_failed"
        envs = stacks.install_hook(assignment.workspace.scratch, self._variables(venvs), self._spec)
        if self._spec.code.snapshot:
            (assignment.workspace.scratch / LISTING_FILE).write_text(json.dumps(code.listing(assignment.code)))
        if not self._spec.ray:
            return Prepared(tuple(envs), built)

        self._failure_code = "no_ray"
        # A set-up script that activates conda has chosen the driver's Python, and Ray must run under the same one.
        python = shutil.which("python", path=envs[0].get("PATH", "")) or str(venvs[0].python)
        ray = ray_node.inspect(python, envs[0])
        if self._spec.cluster and assignment.launch.is_head and not ray.has_dashboard:
            raise RefusedError("`ray job submit` needs the dashboard, which this Ray lacks", "depend on 'ray[default]'")
        self._share_build_settings()
        return Prepared(tuple(envs), built, ray)

    def _variables(self, venvs: Mapping[int, Venv]) -> list[dict[str, str]]:
        """For each group here. The set-up script is sourced in the first one's venv."""
        assignment, groups = self._assignment, self._spec.groups
        envs = {group: variables.for_group(assignment, group, venv, groups[group].env) for group, venv in venvs.items()}
        if not self._spec.setup:
            return list(envs.values())
        self._progress("sourcing the set-up script")
        self._confinement.enter()  # Not before: other jobs may be waiting for the same venv.
        if len(groups) == 1:
            return [setup.source(self._spec.setup, assignment, envs[0], self._log_fd)]
        before = variables.for_group(assignment, min(venvs), venvs[min(venvs)], {})
        after = setup.source(self._spec.setup, assignment, before, self._log_fd)
        return [setup.carry_over(before, after, env, groups[g].env, venvs[g].path) for g, env in envs.items()]

    def _share_build_settings(self) -> None:
        """So that a worker group's venv is built as the job's own was, and found in the same cache."""
        venv, assignment = self._spec.group.venv, self._assignment
        shared = {"settings": assignment.node.build_settings, "secrets": list(assignment.launch.secrets)}
        text = codec.dumps({**shared, "build_env": venv.build_env})
        write_atomically(assignment.workspace.scratch / "build.json", text)

    def _lay_out_folders(self) -> None:
        assignment, output = self._assignment, self._spec.output
        if self._spec.code.snapshot:
            _inside(assignment.workdir, assignment.code).mkdir(parents=True, exist_ok=True)
            if output:
                link = assignment.code / output
                code.link_output(_inside(link.parent, assignment.code) / link.name, assignment.output_dir)
        _make_output_dir(assignment)
        assignment.workspace.progress.touch()
        places = Places(str(assignment.code), str(assignment.workdir), str(assignment.output_dir))
        assignment.workspace.places.write_text(codec.dumps(places))

    def _progress(self, sentence: str) -> None:
        self._tell(Update(progress=sentence))


def _make_output_dir(assignment: Assignment) -> None:
    folder, root = assignment.output_dir, assignment.launch.output_root
    is_shared = root is not None and assignment.node.tenant is not None and folder.parent == Path(root)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except PermissionError:
        if not is_shared:
            raise
        raise RefusedError(f"{user_name()} cannot make {folder}", f"have an admin run: chmod 1777 {root}") from None
    # Without the sticky bit, owners protect nothing, and the file server may well not keep them.
    if is_shared and folder.parent.stat().st_mode & stat.S_ISVTX and folder.lstat().st_uid != os.getuid():
        raise RefusedError(f"the output folder {folder} belongs to another user", hint="submit the job again")


def _inside(path: Path, root: Path) -> Path:
    if not Path(os.path.realpath(path)).is_relative_to(root.resolve()):
        raise RefusedError(f"{path.relative_to(root)} leads out of the job's code through a symlink")
    return path
