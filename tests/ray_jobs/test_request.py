import pytest

from nodeagent import RefusedError
from nodeagent.coordinator.ray_jobs.request import read_request


def read(**body):
    return read_request({"entrypoint": "python train.py", **body})[1]


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ({}, {}),
        ({"entrypoint_num_gpus": 2.0}, {"gpus": 2}),
        ({"entrypoint_num_gpus": 0}, {"gpus": 0}),
        (
            {"entrypoint_num_gpus": 1, "metadata": {"nodes": "2", "gpus-per-node": "4"}},
            {"nodes": 2, "gpus_per_node": 4},
        ),
        ({"entrypoint_num_gpus": 3, "metadata": {"memory": "1GiB"}}, {"gpus": 3, "memory": 1 << 30}),
        ({"metadata": {"owner": "ada", "notes": "a, b", "model": "7b"}}, {}),
        ({"metadata": {"priority": "high", "gpu_models": "many", "preemptible": "true"}}, {"preemptible": True}),
        ({"metadata": {"extra": "vllm, dev"}}, {"extra": ("vllm", "dev")}),
        ({"metadata": {"extra": '["vllm", "dev"]'}}, {"extra": ("vllm", "dev")}),
        ({"metadata": {"build_env": "HCA=a,b,JOBS=4"}}, {"build_env": {"HCA": "a,b", "JOBS": "4"}}),
        ({"metadata": {"build_env": '{"A": "x,B=y"}'}}, {"build_env": {"A": "x,B=y"}}),
        ({"submission_id": "sweep:1"}, {"name": "sweep-1"}),
    ],
)
def test_flags_come_from_metadata_before_entrypoint_gpus(body, flags):
    assert read(**body).flags == flags


@pytest.mark.parametrize(
    "runtime_env",
    [
        {"pip": ["a", "b"]},
        {"pip": "a\nb\n"},
        {"pip": {"packages": ["a", "b"], "pip_check": False}, "_ray_commit": "abc"},
        {"uv": {"packages": ["a", "b"], "uv_pip_install_options": ["--no-cache"]}},
    ],
)
def test_packages_in_any_spelling_become_requirements(runtime_env):
    assert read(runtime_env=runtime_env).requirements == ("a", "b")


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"entrypoint": " "}, "no entrypoint"),
        ({"entrypoint_num_cpus": 1}, "entrypoint_num_cpus"),
        ({"entrypoint_resources": {"TPU": 1}}, "entrypoint_resources"),
        ({"entrypoint_num_gpus": 0.5}, "entrypoint_num_gpus must be a whole number"),
        ({"submission_id": "a/b"}, "cannot be a submission_id"),
        ({"submission_id": ".."}, "cannot be a submission_id"),
        ({"metadata": {"gpu_per_node": "4"}}, "try: gpus_per_node"),
        ({"metadata": {"num_nodes": "4"}}, "try: nodes"),
        ({"metadata": {"nodes": 2}}, "values are strings"),
        ({"metadata": {"nodes": "two"}}, "nodes in the metadata must be"),
        ({"metadata": {"extra": "[vllm"}}, "not valid JSON"),
        ({"metadata": {"secret": "HOME"}}, "secret in the metadata"),
        ({"metadata": {"in-place": "true"}}, "in-place in the metadata"),
        ({"metadata": {"extra": "a"}, "runtime_env": {"pip": ["a"]}}, "cannot be combined"),
        ({"runtime_env": ["pip"]}, "must be an object"),
        ({"runtime_env": {"conda": "base"}}, "conda in the runtime_env"),
        ({"runtime_env": {"container": {"image": "x"}}}, "container"),
        ({"runtime_env": {"image_uri": "x"}}, "image_uri"),
        ({"runtime_env": {"py_executable": "gdb python"}}, "py_executable"),
        ({"runtime_env": {"working_dir": "s3://bucket/code.zip"}}, r"remote URI \(s3://\) in working_dir"),
        ({"runtime_env": {"working_dir": "gcs://code.tar.gz"}}, "code.tar.gz in working_dir"),
        ({"runtime_env": {"py_modules": ["/opt/module"]}}, "not uploaded in py_modules"),
        ({"runtime_env": {"pip": {"packages": ["a"], "pip_install_options": ["--pre"]}}}, "--pre in pip_install"),
        ({"runtime_env": {"env_vars": {"CUDA_VISIBLE_DEVICES": "0"}}}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(body, named):
    with pytest.raises(RefusedError, match=named):
        read(**body)
