"""The downloaded wheels, unpacked and compiled once for all the venvs that tests build.

uv links whatever its cache holds into a venv, and compiles only what has no current bytecode. Without this, each venv
with Ray or PyTorch in it spends 10 to 30 s on the same files.
"""

import contextlib
import filecmp
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import cache_from_source
from pathlib import Path

from uv import find_uv_bin

UNPACKED = "archive-v*"  # Where uv keeps a folder for each wheel. Should that change, the tests only get slower.


def fill(cache, wheels, requirement_lists):
    env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    install = [find_uv_bin(), "pip", "install", "--quiet", "--no-config", "--offline", "--python", sys.executable]
    install += ["--cache-dir", cache, "--find-links", wheels]
    for requirements in requirement_lists:
        with tempfile.TemporaryDirectory(dir=wheels) as target:
            subprocess.run([*install, "--target", target, *requirements], env=env, check=True)
    for archive in cache.glob(f"{UNPACKED}/*/"):
        _borrow_bytecode(archive)
    # Unchecked: some packages ship files that are not valid Python.
    subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", *cache.glob(UNPACKED)], capture_output=True)


def _borrow_bytecode(archive):
    """Most of these packages are installed here too, and already compiled."""
    site = Path(sysconfig.get_path("purelib"))
    for source in archive.rglob("*.py"):
        twin = site / source.relative_to(archive)
        theirs, ours = (Path(cache_from_source(each)) for each in (twin, source))
        if theirs.exists() and not ours.exists() and filecmp.cmp(source, twin, shallow=False):
            shutil.copystat(twin, source)  # Bytecode holds its source's mtime.
            ours.parent.mkdir(exist_ok=True)
            shutil.copyfile(theirs, ours)


@contextlib.contextmanager
def lent(cache, folder):
    """Makes `folder` a cache that has all of `cache`. What is added to it, no other borrower or later run finds.

    Only the unpacked wheels are shared, and uv finds those by links, of which `folder` has its own.
    """
    if not _can_link(cache / "CACHEDIR.TAG", folder):  # Then uv would copy, and compile again.
        yield folder
        return
    shutil.copytree(cache, folder, symlinks=True, ignore=shutil.ignore_patterns(UNPACKED), dirs_exist_ok=True)
    for unpacked in cache.glob(UNPACKED):
        (folder / unpacked.name).symlink_to(unpacked)
    borrowed = _archives(cache, folder)
    yield folder
    for archive in _archives(cache, folder) - borrowed:
        shutil.rmtree(archive)


def _can_link(file, folder):
    try:
        os.link(file, folder / "link")
    except OSError:
        return False
    os.unlink(folder / "link")
    return True


def _archives(cache, folder):
    """Those in `cache` that `folder` has links to."""
    paths = (Path(parent, name) for parent, folders, _ in os.walk(folder) for name in folders)
    return {path.resolve() for path in paths if path.is_symlink()} & {*cache.resolve().glob(f"{UNPACKED}/*")}
