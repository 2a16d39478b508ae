"""`--target`, as far as it goes without a backend."""

import json
import subprocess
import sys
import textwrap

import pytest

KUBERAY = """
    [targets.k8s]
    kind = "kuberay"
    namespace = "research"
    head_cpu = 2
    [[targets.k8s.worker_groups]]
    group_name = "gpu"
    replicas = 2
    gpus_per_worker = 8
"""
DGX = """
    [targets.cloud]
    kind = "dgx"
    base_url = "https://127.0.0.1:1/api/v1"
    client_id = "app"
    client_secret_env = "RUNAI_SECRET"
    project_name = "research"
    container_image = "ray:latest"
    pvcs = [{ claimName = "shared", path = "/shared" }]
"""


def test_dry_run_prints_the_resources_with_the_typed_shape_over_the_targets(shell):
    shell.configure(KUBERAY)
    shell.write({"Train_2.py": ""})
    plan = json.loads(shell("submit", "--target", "k8s", "--nodes", 3, "--dry-run", "python", "Train_2.py").stdout)
    [job] = [each for each in plan if each["kind"] == "RayJob"]
    [group] = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (job["metadata"]["namespace"], group["replicas"], int(limits["nvidia.com/gpu"])) == ("research", 3, 8)
    assert job["metadata"]["name"].startswith("train-2-")


def test_dry_run_needs_no_secret_and_other_commands_name_the_missing_one(shell):
    shell.configure(DGX)
    assert "ray:latest" in shell("run", "--target", "cloud", "--dry-run", "true").stdout
    assert "client_secret_env under [targets.cloud] in" in shell("jobs", "--target", "cloud", code=2).stderr


@pytest.mark.parametrize(
    ("flag", "arguments"),
    [
        ("--lease", ["submit", "--lease", "1m", "true"]),
        ("--simulate", ["run", "--simulate", "1x1", "true"]),
        ("--in-place", ["run", "--in-place", "true"]),
        ("--no-ray", ["run", "--no-ray", "true"]),
        ("--rank", ["logs", "--rank", "0", "demo"]),
        ("--retries", ["ray", "start", "--retries", "1", "demo"]),
        ("--time", ["ray", "start", "--time", "1h", "demo"]),
    ],
)
def test_flag_that_the_target_cannot_honour_is_refused_by_name(shell, flag, arguments):
    shell.configure(KUBERAY)
    assert f"k8s cannot honour {flag}" in shell(*arguments[:-1], "--target", "k8s", arguments[-1], code=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("targets.k8s", "targets.k9s", "there is no target 'k8s' in {file}\n  try: k9s"),
        ('"kuberay"', '"slurm"', "kind under [targets.k8s] in {file} must be one of"),
        ("namespace", "namespce", "namespce under [targets.k8s] in {file} is not a setting\n  try: namespace"),
        ("replicas = 2", "replicas = true", "replicas of worker_groups[0] under [targets.k8s] in {file} must be a wh"),
        ('group_name = "gpu"', "", "group_name of worker_groups[0] under [targets.k8s] in {file} is missing"),
        ('"research"', '"Not A Label"', "under [targets.k8s] in {file} is refused"),
    ],
)
def test_slip_in_a_target_names_the_file_and_the_key(shell, old, new, message):
    shell.configure(KUBERAY.replace(old, new))
    stderr = shell("submit", "--target", "k8s", "--dry-run", "true", code=2).stderr
    assert message.format(file=shell.home / "config.toml") in stderr


def test_kubeconfig_is_relative_to_the_config_and_not_to_the_current_folder(shell):
    shell.configure('[targets.k8s]\nkind = "kuberay"\nkubeconfig = "team.yaml"')
    assert f"no kubeconfig at {shell.home}/team.yaml" in shell("jobs", "--target", "k8s", code=2).stderr


def test_ca_file_is_relative_to_the_config_too(shell):
    shell.configure(DGX + '    ca_file = "ca.pem"')
    stderr = shell("jobs", "--target", "cloud", env={"RUNAI_SECRET": "x"}, code=2).stderr
    assert f"the ca_file {shell.home}/ca.pem" in stderr


def test_target_saved_on_windows_and_in_other_spellings_reads_the_same(shell):
    def plan(toml):
        shell.configure(toml)
        return shell("submit", "--target", "k8s", "--name", "demo", "--dry-run", "true").stdout

    clean = textwrap.dedent(KUBERAY)
    retyped = clean.replace("kuberay", "KubeRay ").replace("head_cpu", "Head-CPU").replace("k8s", "K8s")
    assert plan("\ufeff" + retyped.replace("\n", "\r\n")) == plan(clean)


def test_fleet_target_gives_defaults_that_typed_flags_override(shell):
    shell.configure('[targets.own]\nkind = "fleet"\nnodes = 4\ngpus-per-node = 8\nenv = { A = "1" }')

    def rehearsal(*flags):
        return shell("submit", "--dry-run", *flags, "true").stdout

    whole = ["--ray", "--nodes", 4, "--gpus-per-node", 8, "--env", "A=1"]
    assert rehearsal("--target", "own") == rehearsal(*whole)
    typed = ["--workers", 2, "--env", "B=2"]
    assert rehearsal("--target", "own", *typed) == rehearsal("--ray", "--env", "A=1", *typed)


@pytest.mark.parametrize(("toml", "target", "extra"), [(KUBERAY, "k8s", "kuberay"), (DGX, "cloud", "dgx")])
def test_missing_extra_is_named(shell, toml, target, extra):
    shell.configure(toml)
    without = "import sys; sys.modules.update(kubernetes=None, httpx=None, websockets=None)\n"
    shell.program = [sys.executable, "-c", without + "from nodeagent.cli.main import main; main()"]
    stderr = shell("jobs", "--target", target, env={"RUNAI_SECRET": "x"}, code=2).stderr
    assert f"pip install 'nodeagent[{extra}]'" in stderr
    subprocess.run([sys.executable, "-c", without + "from nodeagent import *"], check=True)
