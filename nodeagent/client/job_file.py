"""Reads a job file: the job flags by name, a command, and worker groups. Every mistake is named with its line."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from nodeagent.client.groups import JobFile, WrittenGroup
from nodeagent.client.yaml_tree import Item, read_yaml
from nodeagent.errors import RefusedError
from nodeagent.model import tables
from nodeagent.model.options import PER_GROUP, READERS, read_layer
from nodeagent.model.spec import MAX_GROUPS, validate_variables

VERSION = 1
GROUP_NAME = "[a-z][a-z0-9_-]{0,31}"
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_JOB_KEYS = {*READERS, "version", "command", "groups"}
_GROUP_KEYS = {*PER_GROUP, "command", "service", "colocate"}


def read_job_file(path: Path) -> JobFile:
    top = _settings(read_yaml(path), "a job file", _JOB_KEYS)
    if (version := top.get("version")) and version.value != str(VERSION):
        raise version.refusal(f"this nodeagent reads job files of version {VERSION} only", "a newer nodeagent")
    command = _command(top["command"]) if "command" in top else ()
    groups = _groups(top["groups"], command) if "groups" in top else [WrittenGroup(command=command)]
    options = _options(top)
    if len(groups) > 1 and options.get("ray"):
        raise top["ray"].refusal("a Ray job has one worker group", "nodeagent.WorkerGroup in its driver")
    return JobFile(options, groups)


def _groups(item: Item, command: Sequence[str] | str) -> list[WrittenGroup]:
    if not isinstance(item.value, dict) or not 1 <= len(item.value) <= MAX_GROUPS:
        raise item.refusal(f"groups must map 1 to {MAX_GROUPS} names to settings", "groups: {trainer: {gpus: 8}}")
    settings = {name: _settings(each, f"the group {name:.80}", _GROUP_KEYS) for name, each in item.value.items()}
    hosts = [name for name, own in settings.items() if "colocate" not in own]
    groups = []
    for name, own in settings.items():
        written = item.value[name]
        if not re.fullmatch(GROUP_NAME, name):
            hint = "up to 32 small letters, digits, - and _, starting with a letter"
            raise written.refusal(f"{name!r:.80} cannot name a group", hint)
        to_run = _command(own["command"]) if "command" in own else command
        if not to_run and len(settings) > 1:
            raise written.refusal(f"the group {name} has no command", "command: python train.py")
        service = "service" in own and _switch("service", own["service"])
        host = _host(own["colocate"], hosts) if "colocate" in own else None
        groups.append(WrittenGroup(name, to_run, _options(own), service, host, written.where))
    if all(group.service for group in groups):
        raise item.refusal("every group is a service, so the job would have nothing to wait for", "service: false")
    return groups


def _settings(item: Item, what: str, known: Collection[str]) -> dict[str, Item]:
    """Those that have a value, under their names in Python."""
    if item.null:
        return {}
    if not isinstance(item.value, dict):
        raise item.refusal(f"{what} must be a mapping of settings", "lines such as `command: python train.py`")
    found: dict[str, Item] = {}
    for key, each in item.value.items():
        name = key.strip().lower().replace("-", "_")
        if name.startswith("x_"):  # A place for anchors.
            continue
        if name in found:
            raise each.refusal(f"{key} is set twice; the other is at {found[name].where}", "keep one")
        if name in known:
            found[name] = each
        elif name in _JOB_KEYS:
            raise each.refusal(f"{key} is for the whole job, not for {what}", "move it to the top level")
        elif name in _GROUP_KEYS:
            raise each.refusal(f"{key} is for a group, not for the whole job", "move it into one of the groups")
        else:
            raise each.refusal(f"{key:.80} is not a setting of {what}", tables.closest(name[:80], known))
    return {name: each for name, each in found.items() if not each.null}


def _options(settings: Mapping[str, Item]) -> dict[str, Any]:
    table = {name: _plain(name, item) for name, item in settings.items() if name in READERS}
    return read_layer(table, lambda name: f"{settings[name].where}: {name}")


def _plain(name: str, item: Item) -> object:
    """The value as the command line would have given it."""
    if READERS[name] is tables.switch:
        return _switch(name, item)
    if READERS[name] is tables.variables:
        return _variables(name, item)
    if READERS[name] is tables.texts and isinstance(item.value, list):
        return [_text(f"each item of {name}", each) for each in item.value]
    return _text(name, item)


def _variables(name: str, item: Item) -> dict[str, str]:
    if isinstance(item.value, dict):
        pairs = [(key, _text(f"{key:.80} in {name}", each), each) for key, each in item.value.items()]
    else:
        pairs = []
        for each in item.value if isinstance(item.value, list) else [item]:
            if not isinstance(each.value, str) or "=" not in each.value:
                raise each.refusal(f"{name} must be a mapping, or a list of NAME=VALUE", f"{name}: {{NAME: VALUE}}")
            key, _, value = each.value.partition("=")
            pairs.append((key, value, each))
    for key, value, each in pairs if name != "node_label" else ():
        try:
            validate_variables({key: value})
        except RefusedError as error:
            raise each.refusal(error.message, error.hint) from None
    return {key: value for key, value, _ in pairs}


def _command(item: Item) -> Sequence[str] | str:
    if isinstance(item.value, list):
        return [_text("each argument of the command", each) for each in item.value]
    if "\xa0" in (line := _text("command", item).strip()):
        raise item.refusal("the command has a no-break space, which separates no words", "a plain space, or a list")
    return line


def _host(item: Item, hosts: Sequence[str]) -> str:
    if (name := _text("colocate", item)) not in hosts:
        hint = tables.closest(name[:80], hosts) if hosts else "leave it out of one group"
        raise item.refusal(f"colocate must name a group that has bundles of its own, not {name!r:.80}", hint)
    return name


def _switch(name: str, item: Item) -> bool:
    if (word := _text(name, item).strip().lower()) not in SWITCHES:
        raise item.refusal(f"{name} must be true or false, not {word!r:.80}")
    return SWITCHES[word]


def _text(what: str, item: Item) -> str:
    if not isinstance(item.value, str):
        kind = "list" if isinstance(item.value, list) else "mapping"
        raise item.refusal(f"{what} must be a single value, not a {kind}", "quotes around it, if it is meant as text")
    return item.value
