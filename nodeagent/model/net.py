"""Names and addresses. Each reader raises a ValueError that completes "it must be ..."."""

import ipaddress
import re
from contextlib import suppress

from nodeagent.errors import RefusedError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def node_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,252}", value, re.ASCII):
        raise ValueError("a name of letters, digits, dots and dashes")
    return value


def ip(value: object) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if value == "localhost" else str(value).strip()))
    except ValueError:
        raise ValueError("an IP address") from None


def host(value: object) -> str:
    for read in (ip, node_name):
        with suppress(ValueError):
            return read(value)
    raise ValueError("a host's name or IP address")


def listen_endpoint(value: object) -> str:
    name, port = _split(value, "ADDRESS:PORT")
    return join_address(ip(name), port)


def endpoint(value: object) -> str:
    name, port = _split(value, "HOST:PORT")
    return join_address(host(name), port)


def is_loopback(address: str) -> bool:
    """Of an IP address, with or without a port. A name may lead anywhere."""
    for text in (address, address.rpartition(":")[0].strip("[]")):
        with suppress(ValueError):
            return ipaddress.ip_address(text).is_loopback
    return False


def require_loopback(setting: str, address: str | None, unless: str) -> None:
    if address is not None and not is_loopback(address):
        flag, hint = (
            "--" + setting.replace("_", "-"),
            f"an address in 127.0.0.0/8, in that flag or as `{setting}` in the config",
        )
        raise RefusedError(f"{flag} must be on loopback, not {address}: there is no TLS until {unless}", hint)


def dialled_at(listening: str, outside_name: str | None = None) -> str:
    """Where others reach a server that has an `outside_name` or, with none, where its own host does."""
    name, port = _split(listening, "ADDRESS:PORT")
    if ipaddress.ip_address(name).is_unspecified:
        return join_address(outside_name or "127.0.0.1", port)
    return join_address(outside_name, port) if outside_name and not is_loopback(name) else listening


def _split(value: object, form: str) -> tuple[str, int]:
    name, _, port = str(value).strip().rpartition(":")
    if not name or not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
        raise ValueError(form)
    return name.strip("[]"), int(port)
