"""What `init` and `join` decide before they change anything."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from nodeagent.config import load_config
from nodeagent.errors import RefusedError
from nodeagent.install import config_file, program, systemd
from nodeagent.install.places import Places


@pytest.fixture
def venv():
    """Root's own, and open to all, which pytest's folders are not."""
    if os.geteuid() != 0:
        pytest.skip("needs root")
    home = Path(tempfile.mkdtemp(dir="/tmp"))
    (home / "venv/lib").mkdir(parents=True)
    (home / "venv/lib/module.py").touch()
    for path in (home, *home.rglob("*")):
        path.chmod(0o755)
    yield home / "venv"
    shutil.rmtree(home)


@pytest.mark.parametrize(
    ("path", "mode", "owner", "complaint"),
    [
        ("..", 0o700, (0, 0), "is closed to them"),
        ("lib/module.py", 0o600, (0, 0), "module.py is closed to them"),
        ("..", 0o777, (0, 0), "others can change"),
        ("lib", 0o1777, (0, 0), "others can change .*/lib"),  # They could add a .pth file.
        ("lib", 0o775, (0, 1500), "others can change .*/lib"),
        ("lib/module.py", 0o644, (1500, 0), "others can change .*/module.py"),
    ],
)
def test_installation_that_is_closed_to_users_or_open_to_their_changes_is_refused(venv, path, mode, owner, complaint):
    program.check([venv])
    os.chown(venv / path, *owner)
    (venv / path).chmod(mode)
    with pytest.raises(RefusedError, match=complaint):
        program.check([venv])


def test_installation_that_the_units_sandbox_hides_is_refused(venv):
    with pytest.raises(RefusedError, match="cannot see /tmp"):
        program.check([venv], hidden=["/home", "/tmp"])


def test_config_holds_any_value_that_a_flag_can(tmp_path):
    places = replace(Places.of("agent"), config=tmp_path / "agent.toml")
    settings = {"env": {"ODD": 'a "b" \\ \n \x7f é 🙂 = #'}, "name": "n1"}
    config_file.write(places, settings)
    assert load_config(places.config).agent.env == settings["env"]
    assert config_file.stored(places, settings) == settings


def test_unit_quotes_what_systemd_would_split_or_expand():
    lines = systemd.unit("agent", ["/opt/my venv/100%/python", "agent"]).splitlines()
    assert [line for line in lines if line.startswith("ExecStart")] == ['ExecStart="/opt/my venv/100%%/python" agent']
