"""What goes to a pod, tried without one: the archive, and the bash that prepares and runs it."""

import io
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

from nodeagent import FleetExecutor, RayCluster, RayJob, RefusedError
from nodeagent.backends.describe import describe
from nodeagent.backends.work import Kind
from tests.support import packages
from tests.support.shell import SCRIPTS


def work_in(folder, command="true", **options):
    return describe(Kind.JOB, "demo", command, folder, **options)


def names_in(work):
    with tarfile.open(fileobj=io.BytesIO(work.archive)) as archive:
        return set(archive.getnames())


@pytest.fixture
def pod(tmp_path):
    """Runs work in an image that has Python and uv, and no nodeagent."""
    tools, code = tmp_path / "image", tmp_path / "a pod's code"
    for folder in (tools, code):
        folder.mkdir()
    (tools / "python").symlink_to(os.path.realpath(sys.executable))
    (tools / "uv").symlink_to(SCRIPTS / "uv")

    def run(work, **variables):
        subprocess.run(["tar", "xz"], input=work.archive, cwd=code, check=True)
        env = {**os.environ, "PATH": f"{tools}:/usr/bin:/bin", "TMPDIR": str(tmp_path), **variables}
        done = subprocess.run(["bash", "-c", work.prepare + work.script], cwd=code, env=env, capture_output=True)
        return done.returncode, (done.stdout + done.stderr).decode()

    return run


@pytest.fixture
def index(tmp_path):
    """With a `ray` that is only a name, since nothing here starts it."""
    packages.wheel(tmp_path / "index", "ray", source="def main(): pass", scripts={"ray": "main"})
    packages.wheel(tmp_path / "index", "tiny", "1.0")
    return {"UV_FIND_LINKS": str(tmp_path / "index")}


def test_archive_depends_on_the_files_alone_and_has_the_library_only_if_they_import_it(tmp_path):
    first = packages.write(tmp_path / "first", {"a.py": "1", "data/b.txt": "2"})
    second = shutil.copytree(first, tmp_path / "second")
    os.utime(second / "a.py", (1, 1))
    assert work_in(first).archive == work_in(second).archive
    assert names_in(work_in(first)) == {"a.py", "data/b.txt"}
    (first / "a.py").write_text("from nodeagent import WorkerGroup")
    assert ".nodeagent/lib/nodeagent/workers/_group.py" in names_in(work_in(first))
    assert work_in(None).archive is None


def test_library_that_ships_needs_none_of_the_modules_that_stay_behind(tmp_path, pod):
    check = """
        import ast, importlib.util, pathlib
        import nodeagent

        for file in pathlib.Path(nodeagent.__file__).parent.glob("*/*.py"):
            for node in ast.walk(ast.parse(file.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("nodeagent.") \\
                        and not node.module.startswith("nodeagent.workers"):
                    exec(ast.unparse(node))
        print(nodeagent.__file__)
    """
    code, output = pod(work_in(packages.write(tmp_path / "code", {"check.py": check}), "python check.py"))
    assert (code, output.partition("/a pod's code/")[2]) == (0, ".nodeagent/lib/nodeagent/__init__.py\n"), output


def test_uv_project_gets_its_locked_versions_and_starts_in_the_workdir(tmp_path, pod, index):
    show = "import demo, os, tiny; print('got', tiny.VERSION, os.path.basename(os.getcwd()))"
    project = packages.project(
        tmp_path / "code", dependencies=["ray", "tiny"], backend="uv_build", files={"sub/show.py": show}
    )
    packages.lock(project, env=index)
    packages.wheel(tmp_path / "index", "tiny", "2.0")
    assert "got 1.0 sub\n" in pod(work_in(project / "sub", "uv run show.py"), **index)[1]

    (project / "pyproject.toml").write_text((project / "pyproject.toml").read_text().replace('"tiny"', '"tiny>1"'))
    code, output = pod(work_in(project / "sub", "python show.py"), **index)
    assert code != 0
    assert "--locked" in output


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "ray\ntiny", "show.py": "import tiny; print('got', tiny.VERSION)"},
        {"show.py": "# /// script\n# dependencies = ['ray', 'tiny']\n# ///\nimport tiny; print('got', tiny.VERSION)"},
    ],
    ids=["requirements", "script"],
)
def test_other_kinds_of_venv_are_built_too(tmp_path, pod, index, files):
    assert "got 1.0\n" in pod(work_in(packages.write(tmp_path / "code", files), "python show.py"), **index)[1]


def test_venv_without_ray_fails_before_the_images_ray_could_stand_in(tmp_path, pod, index):
    code, output = pod(work_in(packages.project(tmp_path / "code", dependencies=["tiny"])), **index)
    assert code == 1
    assert "the job's venv has no Ray" in output


@pytest.mark.parametrize(
    ("commands", "code", "output"),
    [
        (["set -eu", "export A=1 # why", "cd /"], 0, "1 1-red here\n"),
        (["echo before", "(exit 3)", "echo after"], 3, "before\n"),
        (["(exit 0)", "exit 4"], 4, ""),
        (["exit 0"], 1, "error: the pre-Ray commands ended their shell"),
    ],
)
def test_pre_ray_commands_share_the_shell_and_the_first_failure_ends_it(tmp_path, pod, commands, code, output):
    folder = packages.write(tmp_path / "code", {"here": ""})
    options = {"pre_ray_start_commands": commands, "runtime_env_yaml": {"env_vars": {"B": "${A}-red"}}}
    found = pod(work_in(folder, "echo $A $B *", **options))
    assert (found[0], found[1].partition(" before Ray")[0]) == (code, output)


def test_runtime_env_file_reads_as_it_does_for_ray(tmp_path):
    code = packages.write(tmp_path / "code", {"a.py": "", "logs/b.txt": "", "needs.txt": "# pins\ntiny==1.0\n"})
    text = "\ufeffworking_dir: ./\r\nexcludes: [/logs/]\r\npip: needs.txt\r\nenv_vars:\r\n  SEED: 1\r\n"
    (file := tmp_path / "env.yaml").write_text(text, newline="")
    work = work_in(code, runtime_env_yaml=file)
    assert work.runtime_env == {"pip": ["tiny==1.0"], "env_vars": {"SEED": "1"}}
    assert names_in(work) == {"a.py", "needs.txt"}


LAUGHS = "a0: &a0 [ha]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": " "}, "must be a line of shell"),
        ({"command": ["python", "a.py"]}, "must be a line of shell"),
        ({"workdir": "/no/such"}, "there is no folder /no/such"),
        ({"workdir": "~no-such-user"}, "there is no folder .*~no-such-user"),
        ({"workdir": ["code"]}, "workdir must be the path of a folder, not list"),
        ({"pre_ray_start_commands": [1]}, "must be a list of lines of shell"),
        ({"runtime_env_yaml": "missing.yaml"}, "cannot read missing.yaml"),
        ({"runtime_env_yaml": "a: 1\nb: [hunter2"}, "is not valid YAML, at line 2$"),
        ({"runtime_env_yaml": "env-vars: {A: b}"}, "(?s)has the unknown key env-vars.*env_vars"),
        ({"runtime_env_yaml": "- a: 1"}, "must be a mapping"),
        ({"runtime_env_yaml": "env_vars: {A: 1e+5, B: 1.0}"}, "env_vars in runtime_env_yaml must be"),
        ({"runtime_env_yaml": "working_dir: /elsewhere"}, "and the workdir is"),
        ({"runtime_env_yaml": "py_modules: [../lib]"}, "names the local ../lib"),
        ({"runtime_env_yaml": LAUGHS}, "over the limit of 64 KiB"),
    ],
)
def test_bad_arguments_are_refused_by_name(tmp_path, options, message):
    with pytest.raises(RefusedError, match=message):
        RayJob("demo", FleetExecutor()).start(**{"command": "true", "workdir": tmp_path, **options}, dryrun=True)


@pytest.mark.parametrize("timeout", ["10m", float("nan")])
def test_timeout_that_is_no_number_is_refused_before_anything_starts(timeout):
    for call in (RayCluster("demo", FleetExecutor()).start, RayJob("demo", FleetExecutor()).wait):
        with pytest.raises(RefusedError, match="timeout must be a number of seconds"):
            call(timeout=timeout)


@pytest.mark.parametrize("name", ["", "Demo", "1st", "a.b", "a-", "a\n", "a" * 64, None])
def test_name_that_some_backend_would_reject_is_refused_on_all(name):
    with pytest.raises(RefusedError, match="cannot name a job or a cluster"):
        RayJob(name, FleetExecutor())


def test_fleet_plan_needs_no_fleet_and_masks_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    job = RayJob("demo", FleetExecutor(nodes=3, gpus_per_node=2, secret=["KEY"]))
    upload, submit = job.start("python a.py", packages.write(tmp_path, {"a.py": ""}), dryrun=True)
    assert (upload["files"], submit["secrets"]) == (["a.py"], {"KEY": "***"})
    shape = submit["spec"]["groups"][0]["shape"]
    assert (shape["bundles"], shape["gpus"], submit["spec"]["ray"]) == (3, 2, True)
