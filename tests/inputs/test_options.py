import pytest

from nodeagent import RefusedError
from nodeagent.model.options import as_flag, combine, read_layer
from nodeagent.model.spec import Shape


def options(*layers):
    return combine(*(read_layer(layer, as_flag) for layer in layers))


@pytest.mark.parametrize(
    ("typed", "seconds"), [("90s", 90), ("15m", 900), ("2h30m", 9000), ("1D", 86400), ("01:02:03", 3723), (" 5 ", 5)]
)
def test_durations_read_as_typed(typed, seconds):
    assert options({"grace": typed}).grace == seconds


@pytest.mark.parametrize(("typed", "size"), [("512MiB", 512 << 20), ("40G", 40 << 30), ("1.5 gb", 3 << 29)])
def test_sizes_read_as_typed(typed, size):
    assert options({"memory": typed}).memory == size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"memory": "64"}, "--memory must be a size with a unit"),
        ({"grace": "10:30"}, "--grace must be a duration"),
        ({"nodes": "0"}, "--nodes must be a whole number from 1"),
        ({"nodes": True}, "--nodes must be a whole number"),
        ({"cpus": "nan"}, "--cpus must be a number of CPUs"),
        ({"env": ["NAME"]}, "--env must be NAME=VALUE"),
        ({"env": {"LR": 1e5}}, "values are in quotes"),
        ({"python": 3.10}, "--python must be text"),
        ({"gpu_per_node": 2}, "try: gpus_per_node"),
        ({"nodes": 2, "workers": 2}, "--nodes cannot be combined with --workers"),
        ({"interpreter": "python", "extra": "a"}, "--interpreter cannot be combined with --extra"),
    ],
)
def test_bad_flag_is_refused_by_name(flags, message):
    with pytest.raises(RefusedError, match=message):
        options(flags)


def test_later_layer_that_chooses_a_layout_drops_the_earlier_one():
    merged = options({"nodes": 4, "gpus-per-node": 8, "env": {"A": "1", "B": "1"}}, {"gpus": 2, "env": ["B=x=y"]})
    assert (merged.shape(["python"]), merged.env) == (Shape(gpus=2, workers=1), {"A": "1", "B": "x=y"})


@pytest.mark.parametrize(
    ("command", "workers"),
    [
        (["torchrun", "train.py"], 1),
        (["/opt/venv/bin/accelerate", "launch", "train.py"], 1),
        (["python", "-u", "-m", "torch.distributed.run", "train.py"], 1),
        (["env", "A=1", "deepspeed", "train.py"], 1),
        (["bash", "-c", "cd src && NCCL_DEBUG=INFO vllm serve model"], 1),
        (["python", "train.py", "torchrun"], None),
        (["python", "-m", "train", "--engine", "vllm"], None),
        (["bash", "-c", "uv run --extra vllm python train.py"], None),
        (["bash", "-c", "echo 'unclosed torchrun"], None),
    ],
)
def test_launcher_runs_once_per_node(command, workers):
    assert options({"nodes": 2}).shape(command).workers == workers


def test_bad_value_of_a_repeatable_flag_is_shown_as_it_was_typed(shell):
    refusal = shell("run", "--dry-run", "--node-label", "rack", "--", "true", code=2).stderr
    assert "--node-label must be NAME=VALUE, not 'rack'\n" in refusal
