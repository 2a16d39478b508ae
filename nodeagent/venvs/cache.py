"""One Unix user's venvs on one node.

A job's venv has three parts. The shared venv holds its dependencies, and never changes once it is built. The editable
layer holds the install of its own packages. The thin venv, made anew for each job, sees the first and copies the
second. Every job's start waits for this module, so whatever not every job needs is imported where it is used.
"""

import builtins
import os
import site
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nodeagent.errors import RefusedError
from nodeagent.model.venv import VenvInfo, VenvKind, VenvSpec
from nodeagent.venvs import thin as thin_venv
from nodeagent.venvs.claims import claiming
from nodeagent.venvs.digests import digest
from nodeagent.venvs.errors import BuildError
from nodeagent.venvs.python import own_python
from nodeagent.venvs.settings import job_settings, node_settings, redact
from nodeagent.venvs.uv import Uv, find_uv

if TYPE_CHECKING:
    from nodeagent.venvs.builder import Builder

__all__ = ["Venv", "VenvCache", "node_settings"]


@dataclass(frozen=True)
class Venv:
    python: Path
    path: tuple[str, ...]  # Folders to put first on the job's PATH.
    env: Mapping[str, str]  # If the job has a PYTHONPATH of its own, it goes after the one here.
    key: str  # The same for every job with this venv.
    built: bool  # Whether this call built the shared venv.


class VenvCache:
    """`settings` is the environment of uv and of builds. `progress` hears nothing of a cache hit."""

    def __init__(
        self,
        root: Path,
        uv_cache: Path,
        settings: Mapping[str, str],
        progress: Callable[[str], None] = lambda sentence: None,
    ) -> None:
        self._root = root.resolve()
        self._uv_cache = Path(settings.get("UV_CACHE_DIR") or uv_cache).absolute()
        self._owns_uv_cache = self._uv_cache == uv_cache.absolute()
        self._settings = dict(settings)
        self._progress = progress

    def resolve(self, spec: VenvSpec, code: Path, secrets: Mapping[str, str]) -> str:
        """Pins what has no lockfile, for `provide` on any node."""
        with self._reporting(secrets), claiming(self._root, None) as claim:
            return self._builder(spec, code, secrets, claim).resolve()

    def provide(
        self, spec: VenvSpec, code: Path, resolution: str | None, secrets: Mapping[str, str], thin: Path
    ) -> Venv:
        """Builds or finds the shared venv, and makes the job's own in the new folder `thin`.

        Until `thin` is removed, or its lease is over, nothing that it uses is evicted.
        """
        thin = thin.absolute()
        with self._reporting(secrets), claiming(self._root, thin) as claim:
            if spec.needs_building:
                shared = self._builder(spec, code, secrets, claim).provide(resolution, thin)
                return self._finish(thin, shared.key, built=shared.made)
            venv = self._agent(thin) if spec.kind is VenvKind.AGENT else self._interpreter(code / spec.path, thin)
            claim(venv.key)  # For the job cache of that name.
            return venv

    def list(self) -> list[VenvInfo]:
        """The finished venvs, the last used first."""
        from nodeagent.venvs.store import Store

        found = []
        for entry in Store(self._root / "shared"):
            with suppress(FileNotFoundError):  # Evicted just now.
                found.append(VenvInfo(key=entry.key, last_used_at=entry.last_used_at, **entry.facts))
        return sorted(found, key=lambda info: -info.last_used_at)

    def prune(
        self, budget: int, max_age: float, *, job_caches: Path | None = None, scratches: Iterable[Path] = ()
    ) -> builtins.list[VenvInfo]:
        """Evicts what is idle and over `budget` bytes or `max_age` seconds, and returns the venvs among that.

        A budget of 0 evicts all that is idle. `job_caches` holds folders named by `Venv.key`, which count too.
        `scratches` may hold the thin venvs of an earlier release. A uv cache that the settings name is left alone.
        """
        from nodeagent.venvs.eviction import Eviction, Limits

        eviction = Eviction(self._root, Limits(budget, max_age), job_caches)
        with eviction.turn():
            venvs = {self._root / "shared" / venv.key: venv for venv in self.list()}
            evicted = eviction.run([self._uv_cache] if self._owns_uv_cache else [], scratches)
        return [venvs[folder] for folder in evicted if folder in venvs]

    def _builder(
        self, spec: VenvSpec, code: Path, secrets: Mapping[str, str], claim: Callable[[str], None]
    ) -> "Builder":
        from nodeagent.venvs.builder import Builder

        # uv's cache does not know which variables a wheel was built with, so each set of them has its own.
        cache = self._root / "uv" / digest(dict(spec.build_env)) if spec.build_env else self._uv_cache
        uv = Uv(self._settings, spec.build_env, secrets, cache, self._progress)
        return Builder(self._root, uv, spec, code.resolve(), claim)

    def _interpreter(self, python: Path, thin: Path) -> Venv:
        if (python / "bin/python").exists():  # The folder of a venv or of a conda environment.
            python /= "bin/python"
        path, env = thin_venv.wrap_interpreter(thin, python)
        path += thin_venv.add_uv(thin, find_uv(self._settings))
        return Venv(python, path, self._job_env() | env, digest("interpreter", python), built=False)

    def _agent(self, thin: Path) -> Venv:
        sites = [Path(folder) for folder in site.getsitepackages() if os.path.isdir(folder)]
        if site.USER_SITE and Path(__file__).is_relative_to(site.USER_SITE):  # pip install --user
            sites.insert(0, Path(site.USER_SITE))
        thin_venv.create(thin, own_python(), sites)
        if sys.prefix != sys.base_prefix:
            thin_venv.adopt_files(Path(sys.prefix), thin)
        else:  # The scripts lie beside the `lib` that holds their packages.
            for scripts in dict.fromkeys(folder.parents[2] / "bin" for folder in reversed(sites)):
                if scripts.is_dir() and scripts != Path("/usr/bin"):
                    thin_venv.adopt_scripts(scripts, thin)
        return self._finish(thin, digest("agent", sys.prefix, sys.version), built=False)

    def _finish(self, thin: Path, key: str, *, built: bool) -> Venv:
        thin_venv.add_pip(thin)
        path = (str(thin / "bin"), *thin_venv.add_uv(thin, find_uv(self._settings)))
        env = {"VIRTUAL_ENV": str(thin), "UV_PROJECT_ENVIRONMENT": str(thin), "UV_NO_SYNC": "1"}
        return Venv(thin / "bin/python", path, self._job_env() | env, key, built)

    def _job_env(self) -> dict[str, str]:
        return job_settings(self._settings) | {"UV_CACHE_DIR": str(self._uv_cache), "PYTHONNOUSERSITE": "1"}

    @contextmanager
    def _reporting(self, secrets: Mapping[str, str]) -> Iterator[None]:
        """A full disk, or a file that did not ship, fails the build like anything else."""
        try:
            yield
        except BuildError:
            raise
        except RefusedError as error:
            raise BuildError(redact(error.message, self._settings, secrets), error.hint) from None
        except OSError as error:
            raise BuildError(redact(f"cannot make the venv: {error}", self._settings, secrets)) from None
