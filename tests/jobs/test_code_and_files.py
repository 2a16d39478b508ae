"""What ships with a job, and what comes back."""

import os
import subprocess
import time
from pathlib import Path

from tests.support.packages import write
from tests.support.waiting import until


def commit(folder):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def test_snapshot_has_the_edits_and_includes_of_the_moment_it_was_submitted(fleet):
    fleet.write(
        {".gitignore": "*.yaml\n", ".nodeagentignore": "*.ipynb\n", "notes.ipynb": "", "train.txt": "committed"}
    )
    head = commit(fleet.cwd)
    fleet.write({"train.txt": "edited\n", "config.yaml": "needed\n", "other.yaml": ""})
    flags = ["--include", "config.yaml", "--shell", "cat train.txt config.yaml; ls"]

    listing = fleet("submit", "--dry-run", *flags).stdout
    ships, left_out = listing.split("left out:")
    assert "config.yaml  (--include config.yaml)" in ships
    assert "train.txt  (not ignored)" in ships
    assert "other.yaml  (.gitignore)" in left_out
    assert "notes.ipynb  (.nodeagentignore)" in left_out
    assert fleet.json("jobs") == []

    blocker = fleet.running("--nodes", 2, "sleep", "inf")
    job = fleet.submit(*flags)
    fleet.write({"train.txt": "too late\n"})
    fleet("cancel", blocker.id)
    assert fleet("logs", "-f", job).stdout == "edited\nneeded\nconfig.yaml\ntrain.txt\n"
    assert [fleet.json("status", job)[field] for field in ("git_commit", "git_dirty")] == [head, True]


def test_code_over_the_limit_is_refused_before_upload_with_its_largest_folders(shell):
    shell.configure('[coordinator]\nmax_snapshot_size = "1M"')
    shell.up("--simulate", "1x1")
    big = "x" * (2 << 20)
    shell.write({".git/pack": big * 2, ".venv/lib": big * 2, "data/a": big, "src/train.py": "pass"})
    stderr = shell("submit", "true", code=2).stderr
    assert "the code is 2 MiB, over the fleet's limit of 1 MiB; the largest parts are data/ (2 MiB), src/" in stderr
    assert "uploading" not in stderr
    shell.write({".nodeagentignore": "data/"})
    shell("run", "true")


def test_command_starts_in_the_typed_folder_with_run_bits_and_symlinks_kept(fleet, tmp_path):
    fleet.write(
        {"pyproject.toml": "", "tools/go.sh": "#!/bin/sh\npwd; readlink near far; cat near", "top.txt": "top\n"}
    )
    commit(fleet.cwd)
    (fleet.cwd / "tools/go.sh").chmod(0o755)
    (fleet.cwd / "tools/near").symlink_to("../top.txt")
    (fleet.cwd / "tools/far").symlink_to(tmp_path)
    folder, *rest = fleet("run", "./go.sh", cwd="tools").stdout.splitlines()
    assert Path(folder).parts[-2:] == ("code", "tools")
    assert rest == ["../top.txt", str(tmp_path), "top"]


def test_unchanged_code_is_uploaded_once_and_each_job_gets_a_clean_copy(fleet):
    (fleet.cwd / "weights").write_bytes(os.urandom(3 << 20))
    command = ["--shell", "wc -c < weights; echo spoiled > weights"]
    first, second = fleet("run", *command), fleet("run", *command)
    assert "uploading 1 file, 3 MiB" in first.stderr
    assert "uploading" not in second.stderr
    assert first.stdout == second.stdout == f"{3 << 20}\n"


def test_in_place_job_ships_nothing_and_works_in_the_folder_itself(fleet):
    assert "uploading" not in fleet("run", "--in-place", "touch", "made").stderr
    assert (fleet.cwd / "made").exists()


def test_run_ends_with_where_the_outputs_are_and_a_command_that_fetches_the_rest(fleet):
    program = (
        "mkdir -p ckpt; echo $RANK > ckpt/shard$RANK; echo $RANK > ckpt/same; echo x > $NODEAGENT_OUTPUT_DIR/model"
    )
    lines = fleet("run", "--nodes", 2, "--gpus-per-node", 1, "--shell", program).stderr.splitlines()
    [outputs] = [line.removeprefix("outputs: ") for line in lines if line.startswith("outputs: ")]
    assert Path(outputs, "model").read_text() == "x\n"
    [fetch] = [line.split()[2:] for line in lines if line.startswith("  fetch: nodeagent ")]

    assert "sim-1 also has ckpt/same; kept sim-0's" in fleet(*fetch).stderr
    assert {p.name: p.read_text() for p in fleet.cwd.glob(f"{fetch[2]}/ckpt/*")} == {
        "shard0": "0\n",
        "shard1": "1\n",
        "same": "0\n",
    }
    fleet("cp", f"{fetch[1]}/same", "other", "--node", "sim-1")
    assert (fleet.cwd / "other").read_text() == "1\n"


def test_output_flag_links_a_folder_of_the_project_to_the_output_folder(fleet):
    fleet.write({"runs/latest/old": "must not ship"})
    stderr = fleet("run", "--name", "linked", "--output", "runs/latest", "--shell", "echo 1 > runs/latest/new").stderr
    assert "copy of the code" not in stderr
    assert fleet("cp", "linked:", "all").stderr == ""
    fleet("cp", "linked:new", "by-name")
    fleet("cp", "linked:runs/latest", "by-link")
    assert [path.name for folder in ("all", "by-link") for path in (fleet.cwd / folder).iterdir()] == ["new", "new"]
    assert (fleet.cwd / "by-name").read_text() == "1\n"


def test_cp_reads_nothing_outside_the_jobs_own_folders(fleet, tmp_path):
    private = write(tmp_path, {"private": "mine"}) / "private"
    fleet("run", "--name", "nosy", "ln", "-s", private, "link")
    for path in (private, "link", "../logs/0.log", "absent"):
        assert "there is no" in fleet("cp", f"nosy:{path}", "copied", code=2).stderr
    assert not (fleet.cwd / "copied").exists()
    os.mkfifo(fleet.cwd / "pipe")
    assert "is not a regular file" in fleet("cp", "nosy:", "pipe", code=2).stderr


def test_client_that_submits_again_ships_every_edit(fleet, monkeypatch):
    monkeypatch.setattr("nodeagent.client.snapshot._SETTLED", 0.05)
    note = fleet.write({"note": "one"}) / "note"
    with fleet.client() as client:

        def shipped():
            until(lambda: time.time() - note.stat().st_ctime > 0.05)
            job = client.wait(client.submit(["cat", "note"], cwd=fleet.cwd))
            return b"".join(chunk.data for chunk in client.logs(job))

        assert [shipped(), shipped()] == [b"one", b"one"]
        before = note.stat()
        note.write_text("two")
        os.utime(note, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert shipped() == b"two"
