"""A node's venv cache, used as the agent uses it, with a uv that notes its calls."""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from nodeagent.model import codec
from nodeagent.venvs.cache import Venv, VenvCache, node_settings
from nodeagent.venvs.discover import discover
from tests.support.packages import sdist

PROVIDE = """
import json, sys
from pathlib import Path
from nodeagent.model import codec
from nodeagent.model.venv import VenvSpec
from nodeagent.venvs.cache import VenvCache
from nodeagent.venvs.errors import BuildError

root, settings, spec, code, thin = sys.argv[1:]
cache = VenvCache(Path(root), Path(root, "unused"), json.loads(settings), lambda text: print(text, flush=True))
try:
    venv = cache.provide(codec.loads(VenvSpec, spec), Path(code), None, {}, Path(thin))
except BuildError as error:
    sys.exit(str(error))
print(venv.key, venv.built)
"""


@dataclass
class Job:
    venv: Venv
    code: Path
    command: tuple[str, ...]

    def run(self, *command, check=True):
        env = {**self.venv.env, "HOME": os.environ["HOME"], "PATH": ":".join([*self.venv.path, "/usr/bin", "/bin"])}
        done = subprocess.run(command or self.command, cwd=self.code, env=env, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def value(self, expression):
        """Prints `module.NAME` in the job's Python."""
        return self.run("python", "-c", f"import {expression.partition('.')[0]}; print({expression})")

    def importable(self, *modules):
        test = f"from importlib.util import find_spec; print(*filter(find_spec, {modules!r}))"
        return self.run("python", "-c", test).split()


class Node:
    def __init__(self, folder, **settings):
        folder.mkdir()
        self.folder, self.said = folder, []
        self._calls = folder / "calls"
        self._calls.touch()
        stub = folder / "uv"
        stub.write_text(f'#!/bin/sh\necho "$*" >> "{self._calls}"\nexec {find_uv_bin()} "$@"\n')
        stub.chmod(0o755)
        self.settings = {**node_settings(os.environ), "NODEAGENT_UV": str(stub), **settings}

    @property
    def cache(self):
        return VenvCache(self.folder / "venvs", self.folder / "uv-cache", self.settings, self.said.append)

    def uv_calls(self):
        """Those since the last look."""
        calls = self._calls.read_text().splitlines()
        self._calls.write_text("")
        return calls

    def job(self, cwd, *command, secrets=None, resolution=None, in_place=False, **flags):
        """Prepares a job in a new copy of the code, which like a snapshot has no repository."""
        found = discover(cwd, command, **flags)
        attempt = Path(tempfile.mkdtemp(dir=self.folder))
        code = found.root
        if not in_place:
            code = shutil.copytree(code, attempt / "code", symlinks=True, ignore=shutil.ignore_patterns(".git"))
        if not found.spec.locked and resolution is None:
            resolution = self.cache.resolve(found.spec, code, secrets or {})
        venv = self.cache.provide(found.spec, code, resolution, secrets or {}, attempt / "venv")
        return Job(venv, code, found.command)

    def start(self, cwd):
        """Prepares a job in a process of its own, which prints its progress and then "KEY BUILT"."""
        found = discover(cwd, [])
        thin = Path(tempfile.mkdtemp(dir=self.folder), "venv")
        arguments = [self.folder / "venvs", codec.dumps(self.settings), codec.dumps(found.spec), found.root, thin]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, "-c", PROVIDE, *arguments], start_new_session=True, **pipes)


class Gate:
    """Holds the build of the sdist `slow` until it is opened."""

    def __init__(self, index, then=""):
        self._entered, self._open = index.parent / "entered", index.parent / "open"
        self._entered.touch()
        build = f"""
            import time
            with open({str(self._entered)!r}, "a") as file:
                file.write("x")
            while not os.path.exists({str(self._open)!r}):
                time.sleep(0.02)
            {then}
        """
        sdist(index, "slow", build=build)

    def entries(self):
        return len(self._entered.read_text())

    def open(self):
        self._open.touch()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
