"""The examples, as the README and the docs run them."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.support import wheels
from tests.support.shell import SCRIPTS, Shell

REPO = wheels.REPO


def readme_arguments():
    """What the README's first command gives to `nodeagent`."""
    return shlex.split(re.search(r"\.venv/bin/nodeagent (run .*)", (REPO / "README.md").read_text())[1])


def for_this_python(path):
    """The tests have wheels for this Python alone, and a lock covers all that a project allows."""
    path.write_text(path.read_text().replace(">=3.11", "=={}.{}.*".format(*sys.version_info)))


def accuracy(output):
    return float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1])


@pytest.fixture(scope="module")
def digits_home(tmp_path_factory):
    """Shared, so that the example's venvs are built once for all of these tests."""
    return tmp_path_factory.mktemp("digits-home")


def digits_shell(home, cwd):
    shutil.copytree(REPO / "examples", cwd / "examples", ignore=shutil.ignore_patterns("rl"))
    return closing(Shell(home, cwd))


@pytest.fixture(scope="module")
def first_run(closed_world, digits_home, tmp_path_factory):
    with digits_shell(digits_home, tmp_path_factory.mktemp("digits")) as shell:
        return shell(*readme_arguments())


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_readme_command_trains_on_two_nodes(first_run):
    out, err = first_run.stdout, first_run.stderr
    assert accuracy(out) > 90
    assert set(re.findall(r"shard \d: (.*)", out)) == {f"sim-{n}, GPU {gpu}" for n in "01" for gpu in "01"}
    assert set(re.findall(r"(sim-\d): building the venv", err)) == {"sim-0", "sim-1"}
    assert np.load(Path(re.search(r"outputs: (.*)", err)[1], "digits.npz"))["w2"].shape == (64, 10)


def installed(venv):
    """What nodeagent put into a venv, less what says where it came from."""
    [site] = venv.glob("lib/*/site-packages")
    files = [file for file in site.glob("nodeagent*/**/*") if file.name not in ("direct_url.json", "RECORD")]
    return {file.relative_to(site): file.read_bytes() for file in files if file.is_file()}


@pytest.fixture(scope="module")
def installs(closed_world, tmp_path_factory):
    """Two venvs, from a checkout that is gone. Only the one from git has nodeagent's dependencies."""
    folder = tmp_path_factory.mktemp("installs")
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=REPO, text=True)
    for name in filter(lambda name: (REPO / name).is_file(), listed.split("\0")):
        (folder / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPO / name, folder / "clone" / name)
    env = {**os.environ, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels.WHEELS)}

    def run(*command):
        subprocess.run(command, cwd=folder, env=env, check=True)

    def install(venv, *arguments):
        run(sys.executable, "-m", "venv", "--without-pip", venv)
        run(sys.executable, "-m", "pip", "--python", venv, "install", "--quiet", "--no-compile", *arguments)

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone")
    install("from-wheel", "--no-deps", *folder.glob("nodeagent-*.whl"))
    for arguments in (["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "all"]):
        run("git", "-C", "clone", *arguments)
    install("from-git", f"git+{(folder / 'clone').as_uri()}")
    shutil.rmtree(folder / "clone")
    return folder


@pytest.mark.slow
@pytest.mark.long
def test_wheel_installs_the_same_files_as_git(installs):
    from_git = installed(installs / "from-git")
    assert {"__init__.py", "METADATA", "entry_points.txt"} <= {file.name for file in from_git}
    assert installed(installs / "from-wheel") == from_git


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.long
def test_second_run_by_an_install_outside_the_checkout_ends_the_same_and_builds_nothing(
    first_run, digits_home, installs, tmp_path
):
    with digits_shell(digits_home, tmp_path) as shell:
        shell.program = [installs / "from-git/bin/nodeagent"]
        second = shell(*readme_arguments(), env={"NODEAGENT_UV": "/bin/false"})
    assert accuracy(second.stdout) == accuracy(first_run.stdout) > 90
    assert not re.search(r"sim-\d: ", second.stderr)


@pytest.fixture(scope="module")
def loss_under_torchrun(closed_world):
    pytest.importorskip("torch")
    command = [SCRIPTS / "torchrun", "--nproc-per-node=4", "--master-addr=127.0.0.1", REPO / "examples/ddp.py"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return re.search(r"final loss: 0\.\d+ with 4 ranks", subprocess.check_output(command, env=env, text=True))[0]


@pytest.mark.parametrize("launcher", ["python", "torchrun"])
@pytest.mark.slow
@pytest.mark.long
def test_ddp_script_ends_with_the_same_loss_as_under_torchrun(fleet, loss_under_torchrun, launcher):
    shutil.copy(REPO / "examples/ddp.py", fleet.cwd)
    flags = ["--nodes", 2, "--gpus-per-node", 2, "--interpreter", sys.executable]
    assert f"[rank 0] {loss_under_torchrun}\n" in fleet("run", *flags, "--", launcher, "ddp.py").stdout


@pytest.mark.gpu
def test_ddp_script_runs_on_nccl_where_there_are_gpus(shell):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no CUDA GPU, or PyTorch is built without CUDA")
    flags = ["--nodes", 1, "--interpreter", sys.executable, "--env", "NCCL_DEBUG=VERSION"]
    output = shell("run", *flags, "--", "python", REPO / "examples/ddp.py").stdout
    assert "NCCL version" in output
    assert "final loss: 0." in output


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(1200)
def test_rl_example_learns_through_ray_job_submit(shell):
    """The backends' contract has it go through `run`."""
    pytest.importorskip("torch")
    shutil.copytree(REPO / "examples/rl", shell.cwd, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*", "uv.lock"))
    for_this_python(shell.cwd / "pyproject.toml")
    shell.configure(f'[agent]\ncache_dir = "{shell.home}/cache"')  # One for both nodes, to build PyTorch's venv once.
    shell.up("--simulate", "2x2")
    submit = [SCRIPTS / "ray", "job", "submit", "--working-dir", ".", "--metadata-json", '{"nodes": "2"}', "--"]
    env = shell.env | shell.json("ray", "env")
    output = subprocess.check_output([*submit, "python", "train.py"], cwd=shell.cwd, env=env, text=True)
    rewards = [float(reward) for reward in re.findall(r"reward ([\d.]+)", output)]
    assert rewards[0] < 0.2
    assert rewards[-1] > 0.8
    assert len({venv["key"] for venv in shell.json("venv", "list")}) == 3
