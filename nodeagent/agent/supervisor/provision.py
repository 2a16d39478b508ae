"""The venvs of the groups on one node, and which node resolves those that have no lockfile."""

from collections.abc import Callable, Mapping
from pathlib import Path

from nodeagent.agent.assignment import OWNER_VARIABLE, Assignment
from nodeagent.agent.supervisor import ray_node
from nodeagent.errors import RefusedError
from nodeagent.model.attempt import Launch
from nodeagent.venvs.cache import Venv, VenvCache


def unlocked(launch: Launch) -> tuple[set[int], set[int]]:
    """The groups whose dependencies this node resolves, and those whose resolutions it waits for."""
    groups = {_owner(launch, group) for group in launch.groups if not launch.spec.groups[group].venv.locked}
    ours = set(filter(launch.leads, groups))
    return ours, set() if launch.is_prefetch else groups - ours


def _owner(launch: Launch, group: int) -> int:
    """Groups with equal venvs share that of the first of them."""
    return launch.spec.venvs.index(launch.spec.groups[group].venv)


class Provision:
    def __init__(self, assignment: Assignment, progress: Callable[[str], None]) -> None:
        self._assignment, self._launch, node = assignment, assignment.launch, assignment.node
        settings = {**node.build_settings, OWNER_VARIABLE: assignment.attempt_id}  # Builds can be orphaned too.
        self._cache = VenvCache(node.venv_cache, Path(node.uv_cache), settings, progress)

    def resolve(self, group: int) -> str:
        return self._cache.resolve(self._launch.spec.groups[group].venv, self._assignment.code, self._launch.secrets)

    def provide(self, resolutions: Mapping[int, str]) -> dict[int, Venv]:
        """By group. Those of a Ray job's worker groups are only built: they will find them in the cache."""
        launch, spec = self._launch, self._launch.spec
        folder, scratch, made = self._assignment.code, self._assignment.workspace.scratch, {}
        for owner in sorted({_owner(launch, group) for group in launch.groups}):
            venv, thin = spec.groups[owner].venv, scratch / (f"venv-{owner}" if owner else "venv")
            made[owner] = self._cache.provide(venv, folder, resolutions.get(owner), launch.secrets, thin)
        for number, other in enumerate(spec.group_venvs):
            theirs = self._cache.provide(other, folder, None, launch.secrets, scratch / f"group-venv-{number}")
            if spec.ray and not spec.setup:  # A set-up script may choose another Ray for the cluster.
                ours, found = (ray_node.inspect(str(each.python), each.env).versions for each in (made[0], theirs))
                if found != ours:
                    raise RefusedError(f"a worker group's venv ({other}) has {found}, and the job's has {ours}")
        return {group: made[_owner(launch, group)] for group in launch.groups}
