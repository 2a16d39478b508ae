import os
import platform
import shutil
import sys
from pathlib import Path

import pytest
import ray

from nodeagent.errors import NodeagentError, RefusedError
from nodeagent.venvs import lease
from nodeagent.workers import Venv, WorkerBuilder, WorkerGroup
from tests.support import packages
from tests.support.waiting import until
from tests.workers.groups import facts, start

PYTHON = platform.python_version()
WORKER = """
    import os, shutil, sys

    import only_in_extra

    class Engine:
        def where(self, tag):
            env = os.environ
            return tag, __file__, sys.prefix, env["VIRTUAL_ENV"], env["UV_PROJECT_ENVIRONMENT"], shutil.which("python")
"""


@pytest.fixture
def project(nodes, request, monkeypatch):
    """Makes a project in the driver's copy of the code, and copies it to the other node as an agent would."""
    home, away = (nodes[name] / "code" / request.node.originalname for name in ("node-10", "node-2"))

    def make(dependencies, wheels, *, lock=False, toml="", files=None):
        for wheel in wheels:
            packages.wheel(home / "wheels", *wheel)
        packages.project(home, "demo", dependencies, toml=f'{toml}\n[tool.uv]\nfind-links = ["wheels"]', files=files)
        if lock:
            packages.lock(home)
        shutil.copytree(home, away)
        monkeypatch.chdir(home)
        monkeypatch.syspath_prepend(home)
        return home, away

    yield make
    for copy in (home, away):
        shutil.rmtree(copy, ignore_errors=True)


def builds(folder):
    return {mark: mark.read_text() for mark in folder.glob("venvs/shared/*/ready.json")}


@pytest.mark.slow
def test_extra_is_built_once_on_each_node_and_runs_that_nodes_copy_of_the_code(nodes, project, reserve):
    toml = '[project.optional-dependencies]\nengine = ["only-in-extra"]'
    home, away = project([f"ray=={ray.__version__}"], [["only-in-extra"]], toml=toml, files={"engine.py": WORKER})
    cluster = reserve([2, 1])
    before = {name: builds(folder) for name, folder in nodes.items()}
    with WorkerGroup(cluster, WorkerBuilder("engine.Engine"), venv="engine") as group:
        seen = ray.get(group.run_all_workers_single_data("where", "positional"))
        thins = [Path(prefix) for _, _, prefix, *_ in seen]
        assert not any(map(lease.is_over, thins))
    until(lambda: all(map(lease.is_over, thins)))  # So the cache may evict the venv, though the cluster lives on.
    for (tag, file, prefix, *named, python), copy in zip(seen, [away, away, home], strict=True):
        assert (tag, file) == ("positional", str(copy / "engine.py"))
        assert prefix.startswith(str(copy.parents[1] / "scratch"))
        assert (named, python) == ([prefix, prefix], f"{prefix}/bin/python")
    after = {name: builds(folder) for name, folder in nodes.items()}
    assert [len(after[name]) - len(before[name]) for name in nodes] == [1, 1]

    WorkerGroup(cluster, WorkerBuilder("engine.Engine"), workers_per_node=1, venv=Venv(extras=["engine"])).shutdown()
    assert {name: builds(folder) for name, folder in nodes.items()} == after


@pytest.mark.slow
def test_interpreter_is_used_as_it_is(reserve, tmp_path):
    python = tmp_path / "a folder" / "python"
    packages.write(python.parent, {"python": f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"\n'})
    python.chmod(0o755)
    [seen] = facts(start(reserve([1]), venv=Venv(interpreter=python), env_vars={"PATH": "/mine:/usr/bin:/bin"}))
    assert seen["env"]["WRAPPED"] == "yes"
    assert str(python.parent) in seen["env"]["PATH"].removesuffix("/mine:/usr/bin:/bin")


@pytest.mark.slow
def test_venv_with_another_ray_is_refused_with_both_versions_and_leaves_nothing(nodes, project, reserve):
    project(["ray==1.0"], [["ray", "1.0"]], lock=True)
    before = os.listdir(nodes["node-2"] / "scratch")
    with pytest.raises(RefusedError, match=f"node-2, the venv has Ray 1.0, but .* runs Ray {ray.__version__}"):
        start(reserve([1]), venv=Venv())
    assert os.listdir(nodes["node-2"] / "scratch") == before


@pytest.mark.slow
def test_venv_without_ray_is_refused(project, reserve):
    project([], [["unused"]])
    with pytest.raises(RefusedError, match="has no Ray"):
        start(reserve([1]), venv=Venv())


@pytest.mark.slow
def test_python_that_differs_even_in_its_patch_level_is_refused_with_both_versions(reserve, tmp_path):
    other = f"{PYTHON.rpartition('.')[0]}.99"
    files = {
        "sitecustomize.py": f"import sys; sys.version = sys.version.replace({PYTHON!r}, {other!r})",
        "python": f'#!/bin/sh\nPYTHONPATH={tmp_path} exec {sys.executable} "$@"\n',
    }
    (packages.write(tmp_path, files) / "python").chmod(0o755)
    cluster = reserve([1])
    for venv in (Venv(interpreter=tmp_path / "python"), Venv(python=other)):
        with pytest.raises(RefusedError, match=f"Python {other}, but the Ray cluster runs Python {PYTHON}"):
            start(cluster, venv=venv)


def test_build_that_fails_names_the_node_and_the_package(project, reserve):
    project(["no-such-package"], [["unused"]])
    with pytest.raises(NodeagentError, match=r"(?s)on node-2, .*no-such-package"):
        start(reserve([1]), venv=Venv())


def test_node_with_a_stale_or_missing_project_is_refused(project, reserve):
    _, away = project([], [["unused"]], lock=True)
    cluster = reserve([1])
    (away / "uv.lock").write_text("")
    with pytest.raises(RefusedError, match=r"on node-2, .*uv.lock differs from the driver's"):
        start(cluster, venv=Venv())
    shutil.rmtree(away)
    with pytest.raises(RefusedError, match=r"is missing\n.*working_dir"):
        start(cluster, venv=Venv())


def test_bad_venv_is_refused_on_the_driver(project, reserve, tmp_path):
    project([], [["unused"]])
    cluster = reserve([1])
    for venv, complaint in [
        ("vlm", "vlm"),
        ("./folder", "a Venv or the name of an extra"),
        (Venv(tmp_path), "no uv project"),
        (Venv(tmp_path / "absent"), "not a folder"),
    ]:
        with pytest.raises(RefusedError, match=complaint):
            start(cluster, venv=venv)
    with pytest.raises(ValueError, match="not a string"):
        Venv(extras="vllm")
