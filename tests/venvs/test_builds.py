import base64
import os
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nodeagent.venvs.cache import node_settings
from nodeagent.venvs.discover import discover
from nodeagent.venvs.errors import BuildError
from tests.support.packages import lock, project, sdist, wheel, write
from tests.support.waiting import until
from tests.venvs.node import Gate, Node

SECRET = "s3cret-canary"


def crowd(node, code, gate):
    """The output of three jobs, of which two waited for the first one's build."""
    first = node.start(lock(project(code, "demo", ["slow"])))
    try:
        until(gate.entries)
        others = [node.start(code) for _ in range(2)]
        assert {process.stdout.readline() for process in others} == {"waiting for another job's build\n"}
    finally:
        gate.open()
    return [process.communicate()[0] for process in (first, *others)]


def test_jobs_that_start_together_cause_one_build(node, code, index):
    results = [output.splitlines()[-1] for output in crowd(node, code, Gate(index))]
    key = node.cache.list()[0].key
    assert results == [f"{key} True", f"{key} False", f"{key} False"]
    assert sum(call.startswith("sync") for call in node.uv_calls()) == 1


def test_failed_build_is_shared_by_its_waiters_and_tried_again_by_a_later_job(node, code, index):
    outputs = crowd(node, code, Gate(index, then="raise SystemExit('nvcc is missing')"))
    assert all("nvcc is missing" in output for output in outputs)
    assert sum(call.startswith("sync") for call in node.uv_calls()) == 1
    with pytest.raises(BuildError, match="nvcc is missing"):
        node.job(code)
    assert sum(call.startswith("sync") for call in node.uv_calls()) == 1


@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["with its uv", "and its uv left running"])
def test_killed_build_is_never_taken_for_a_finished_one(node, code, index, kill):
    gate = Gate(index)
    builder = node.start(lock(project(code, "demo", ["alpha", "slow"])))
    try:
        until(gate.entries)
        kill(builder.pid, signal.SIGKILL)
        builder.communicate()
        assert node.cache.list() == []
    finally:
        gate.open()
    job = node.job(code)
    assert (job.venv.built, job.importable("alpha", "slow")) == (True, ["alpha", "slow"])


def test_shared_venv_has_its_bytecode_compiled(node, code):
    job = node.job(write(code, {"requirements.txt": "alpha"}))
    check = "import importlib.util as util, os; print(os.path.exists(util.find_spec('alpha').cached))"
    assert job.run("python", "-c", check) == "True"


def test_build_env_reaches_the_build_though_uv_has_a_wheel_from_another(node, code, index):
    sdist(index, "kernels", build="BUILT = os.environ.get('ARCH')")
    lock(project(code, "demo", ["kernels"]))
    jobs = [node.job(code, build_env=env) for env in ({}, {"ARCH": "9.0"}, {"ARCH": "10.0"})]
    assert [job.value("kernels.BUILT") for job in jobs] == ["None", "9.0", "10.0"]
    assert "ARCH" not in jobs[1].venv.env


@pytest.mark.parametrize("kind", ["locked project", "project", "requirements"])
def test_package_without_isolation_is_built_against_each_venvs_own_torch(node, code, index, kind):
    build = "import torch; BUILT = torch.VERSION"
    sdist(index, "flash", requires=["torch"], build=build, static=kind == "locked project")
    settings = '[tool.uv]\nno-build-isolation-package = ["flash"]'
    for version in ("1.0", "2.0"):
        wheel(index, "torch", version)
        if kind == "requirements":
            write(code, {"requirements.txt": f"flash\ntorch=={version}", "pyproject.toml": settings})
        else:
            project(code, "demo", ["flash", f"torch=={version}"], toml=settings)
        assert node.job(lock(code) if kind == "locked project" else code).value("flash.BUILT") == version


def test_failed_build_that_prints_a_secret_does_not_show_it(node, code, index):
    sdist(index, "loud", build="raise SystemExit('token ' + os.environ['TOKEN'] + ' at https://me:pw@host.invalid')")
    with pytest.raises(BuildError, match=r"token \*\*\* at https://\*\*\*@host") as failure:
        node.job(write(code, {"requirements.txt": "loud"}), secrets={"TOKEN": SECRET})
    assert SECRET not in str(failure.value)


@pytest.fixture
def private_index(tmp_path):
    """The address of an index that has `private`, for those who know the secret."""
    wheel(tmp_path / "served/private", "private")

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == f"Basic {base64.b64encode(f'me:{SECRET}'.encode()).decode()}":
                return super().send_head()
            return self.send_error(401)

        def guess_type(self, path):
            return "application/octet-stream"

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("kind", ["project", "index in requirements", "URL in requirements"])
def test_private_index_gets_its_secret_and_nothing_else_does(tmp_path, code, private_index, kind):
    # Online, but with no index other than the test's own.
    settings = {"UV_OFFLINE": "0", "UV_DEFAULT_INDEX": f"http://{private_index}", "UV_CACHE_DIR": f"{tmp_path}/a/cache"}
    first, second = Node(tmp_path / "a", **settings), Node(tmp_path / "b", **settings)
    second.settings["UV_CACHE_DIR"] = f"{tmp_path}/b/cache"
    url, secrets = f"http://me:${{TOKEN}}@{private_index}", {"TOKEN": SECRET}
    if kind == "project":
        project(code, "demo", ["private"], toml=f'[[tool.uv.index]]\nname = "corp"\nurl = "http://{private_index}"')
        secrets = {"UV_INDEX_CORP_USERNAME": "me", "UV_INDEX_CORP_PASSWORD": SECRET}
    elif kind == "index in requirements":
        write(code, {"requirements.txt": f"--extra-index-url {url}\nprivate"})
    else:
        write(code, {"requirements.txt": f"private @ {url}/private/private-1.0-py3-none-any.whl"})
    spec = discover(code, []).spec
    with pytest.raises(BuildError, match="401"):
        first.cache.resolve(spec, code, {})

    resolution = first.cache.resolve(spec, code, secrets)
    job = second.job(code, resolution=resolution, secrets=secrets)

    assert job.importable("private") == ["private"]
    assert SECRET not in str([resolution, job.venv, first.said, second.said, first.uv_calls(), second.uv_calls()])
    kept = [path for node in (first, second) for path in (node.folder / "venvs").rglob("*") if path.is_file()]
    assert [path for path in kept if not path.is_symlink() and SECRET.encode() in path.read_bytes()] == []


def test_node_settings_say_where_packages_come_from_and_not_which_or_where_to():
    kept = {"HOME": "/home/me", "https_proxy": "http://proxy.invalid", "UV_DEFAULT_INDEX": "https://a.invalid"}
    dropped = ["UV_PROJECT_ENVIRONMENT", "UV_NO_DEV", "UV_PYTHON", "UV_CONSTRAINT", "VIRTUAL_ENV", "PYTHONPATH", "CC"]
    pip = {"PIP_INDEX_URL": "https://b.invalid", "PIP_FIND_LINKS": "/a /b"}
    assert node_settings({**kept, **pip, **dict.fromkeys(dropped, "1")}) == {**kept, "UV_FIND_LINKS": "/a,/b"}
