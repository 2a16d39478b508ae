"""The steps from a spec to a thin venv. Each keeps its result, and imports what makes it only when it has none."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path

from nodeagent.model import codec
from nodeagent.model.venv import VenvSpec
from nodeagent.venvs import editables, thin
from nodeagent.venvs.declared import read_declared
from nodeagent.venvs.digests import digest
from nodeagent.venvs.files import Table, join, read_text
from nodeagent.venvs.python import Python, find_python, own_python
from nodeagent.venvs.recipe import Recipe, Resolution
from nodeagent.venvs.settings import index_settings
from nodeagent.venvs.store import Entry, Store
from nodeagent.venvs.uv import Uv


class Builder:
    def __init__(self, root: Path, uv: Uv, spec: VenvSpec, code: Path, claim: Callable[[str], None]) -> None:
        self._root = root
        self._uv = uv
        self._spec = spec
        self._code = code
        self._claim = claim
        self._declared = read_declared(spec.kind, join(code, spec.path), code)

    def resolve(self) -> str:
        recipe = self._recipe(self._python(), pins="")

        def make(folder: Path) -> Table:
            from nodeagent.venvs import pins, stage

            self._uv.progress("resolving the dependencies")
            with stage.staged(recipe, folder) as staged:
                resolution = Resolution(recipe.python.minor, pins.resolve(recipe, staged, self._uv))
            (folder / "resolution.json").write_text(codec.dumps(resolution))
            return {}

        entry = self._once("resolutions", self._resolution_key(recipe), make)
        return (entry.folder / "resolution.json").read_text()

    def provide(self, resolution: str | None, venv: Path) -> Entry:
        """Makes the thin `venv`, and returns the shared one under it."""
        if self._spec.locked and self._declared.lockfile:
            recipe = self._recipe(self._python(), read_text(self._declared.lockfile))
            shared = self._checked_shared(recipe)
        else:
            resolved = codec.loads(Resolution, resolution or self.resolve())
            recipe = self._recipe(self._python(resolved.python), resolved.pins)
            self._claim(self._resolution_key(recipe))  # So that a retry of a long job gets the same versions.
            shared = self._shared(recipe)
        shared.mark_used()
        layer = self._layer(recipe, shared) if recipe.editables else None
        thin.create(venv, recipe.python, [shared.folder / "venv" / recipe.python.site])
        thin.adopt_files(shared.folder / "venv", venv)
        if layer:
            editables.apply(layer, recipe, venv)
        return shared

    def _resolution_key(self, recipe: Recipe) -> str:
        return digest(recipe.inputs_key, index_settings(self._uv.env))

    def _recipe(self, python: Python, pins: str) -> Recipe:
        return Recipe(self._spec, self._code, self._declared, python, index_settings(self._uv.settings), pins)

    def _python(self, minor: str | None = None) -> Python:
        """The Python asked for. Where that leaves a choice, `minor` is the one that the job's first node made."""
        request = self._spec.python or self._declared.pinned_python or self._declared.requires_python or ">=3"
        python = self._find_python(request)
        if minor in (None, python.minor):
            return python
        return self._find_python(f"{request},=={minor}.*" if request[0] in "<>=~!" else f"=={minor}.*")

    def _find_python(self, request: str) -> Python:
        def make(folder: Path) -> Table:
            python = find_python(request, self._uv, folder)
            return {"python": asdict(python), "stamp": python.stamp()}

        def unchanged(entry: Entry) -> bool:
            return bool(Python(**entry.facts["python"]).stamp() == entry.facts["stamp"])

        # The asker's own Python goes first, so a job's process would otherwise choose for the agent's later jobs.
        key = digest(request, own_python().executable)
        return Python(**self._once("pythons", key, make, unchanged).facts["python"])

    def _checked_shared(self, recipe: Recipe) -> Entry:
        """The shared venv of a lockfile, unless that is stale."""
        shared = cache(lambda: self._shared(recipe))

        def check(folder: Path) -> Table:
            from nodeagent.venvs import pins, stage

            self._uv.progress("checking the lockfile")
            with stage.staged(recipe, folder) as staged:
                pins.check_lockfile(recipe, staged, self._uv, lambda: shared().folder / "venv")
            return {}

        self._once("checks", digest(recipe.inputs_key, recipe.pins), check)
        return shared()

    def _shared(self, recipe: Recipe) -> Entry:
        def make(folder: Path) -> Table:
            from nodeagent.venvs import shared, slots, stage

            slot = slots.build_slot(self._root / "slots", lambda: self._uv.progress("waiting for other venvs' builds"))
            with slot, stage.staged(recipe, folder) as staged:
                self._uv.progress(f"building the venv of {recipe.source}")
                shared.build(recipe, staged, self._uv, folder / "venv", self._root / "uv")
            return {
                "source": recipe.source,
                "python_version": recipe.python.version,
                "size_bytes": shared.size_of(folder),
                "built_at": time.time(),
            }

        return self._once("shared", recipe.key, make)

    def _layer(self, recipe: Recipe, shared: Entry) -> Entry:
        def make(folder: Path) -> Table:
            from nodeagent.venvs import layer, stage

            self._uv.progress("installing the project")
            with stage.staged(recipe, folder) as staged:
                return layer.build(recipe, staged, self._uv, shared.folder / "venv", folder)

        return self._once("editables", editables.key(recipe), make)

    def _once(
        self, shelf: str, key: str, make: Callable[[Path], Table], usable: Callable[[Entry], bool] = lambda entry: True
    ) -> Entry:
        def on_wait() -> None:
            self._uv.progress("waiting for another job's build")

        self._claim(key)
        return Store(self._root / shelf).once(key, make, on_wait=on_wait, means=self._uv.env, usable=usable)
