"""Which of a node's environment variables reach builds, and which of those reach jobs."""

import re
from collections.abc import Mapping

_INDEXES = {"UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS", "UV_INDEX_STRATEGY"}
_FOR_JOBS = {
    *_INDEXES,
    *("UV_OFFLINE", "UV_INSECURE_HOST", "UV_HTTP_TIMEOUT", "UV_HTTP_CONNECT_TIMEOUT", "UV_HTTP_RETRIES"),
    *("UV_SYSTEM_CERTS", "UV_NATIVE_TLS", "SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *("GIT_SSL_CAINFO", "UV_PYTHON_DOWNLOADS", "UV_PYTHON_INSTALL_DIR", "UV_PYTHON_INSTALL_MIRROR"),
    *("UV_PYTHON_PREFERENCE", "UV_MANAGED_PYTHON", "UV_NO_MANAGED_PYTHON", "UV_PYTHON_DOWNLOADS_JSON_URL"),
}
_FOR_BUILDS = {
    *_FOR_JOBS,
    *("HOME", "PATH", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME"),
    *("NODEAGENT_UV", "UV_CACHE_DIR", "UV_LOCK_TIMEOUT", "UV_KEYRING_PROVIDER", "UV_CREDENTIALS_DIR"),
    *("NETRC", "SSL_CLIENT_CERT", "SSH_AUTH_SOCK", "GIT_SSH_COMMAND"),
    *("CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH"),  # Where this node keeps its toolkit.
}
_PERSONAL = {"XDG_CONFIG_HOME", "XDG_DATA_HOME", "UV_CACHE_DIR", "UV_CREDENTIALS_DIR", "SSH_AUTH_SOCK"}
_FOR_BUILDS_PATTERN = re.compile(r"UV_INDEX_\w+_(USERNAME|PASSWORD)|UV_CONCURRENT_\w+|(?i:(https?|all|no)_proxy)")

# pip's variable: uv's, what separates uv's values, and other variables by which uv may have been told already.
_FROM_PIP = {
    "PIP_INDEX_URL": ("UV_INDEX_URL", " ", ["UV_DEFAULT_INDEX"]),
    "PIP_EXTRA_INDEX_URL": ("UV_EXTRA_INDEX_URL", " ", ["UV_INDEX"]),
    "PIP_FIND_LINKS": ("UV_FIND_LINKS", ",", []),
    "PIP_TRUSTED_HOST": ("UV_INSECURE_HOST", " ", []),
    "PIP_CERT": ("SSL_CERT_FILE", " ", []),
}
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")


def node_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """What builds get of a daemon's environment: where packages come from, and nothing about which or where to."""
    settings = {name: value for name, value in environ.items() if value and _is_for_builds(name)}
    for pip_name, (name, separator, others) in _FROM_PIP.items():
        if environ.get(pip_name) and settings.keys().isdisjoint([name, *others]):
            settings[name] = separator.join(environ[pip_name].split())
    return settings


def without_personal(settings: Mapping[str, str]) -> dict[str, str]:
    """For builds under another account, which has folders and keys of its own."""
    return {name: value for name, value in settings.items() if name not in _PERSONAL}


def job_settings(settings: Mapping[str, str]) -> dict[str, str]:
    """What lets a job's own uv find the node's indexes, less the node's credentials."""
    return {name: _URL_CREDENTIALS.sub("", value) for name, value in settings.items() if name in _FOR_JOBS}


def index_settings(settings: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in job_settings(settings).items() if name in _INDEXES}


def redact(text: str, settings: Mapping[str, str], secrets: Mapping[str, str]) -> str:
    from urllib.parse import quote

    values = [*secrets.values(), *(value for name, value in settings.items() if name.endswith("_PASSWORD"))]
    for value in (*settings.values(), *secrets.values()):
        values += [found[:-1].rpartition(":")[2] for found in _URL_CREDENTIALS.findall(value)]
    # Line by line, since uv indents what a build prints.
    lines = {line.strip() for value in values for line in value.splitlines()} - {""}
    for value in sorted(lines | {quote(line, safe="") for line in lines}, key=len, reverse=True):
        # A user name such as "me" must not blot out half of every word.
        text = re.sub(re.escape(value) if len(value) > 3 else rf"(?<!\w){re.escape(value)}(?!\w)", "***", text)
    return _URL_CREDENTIALS.sub("***@", text)


def _is_for_builds(name: str) -> bool:
    return name in _FOR_BUILDS or _FOR_BUILDS_PATTERN.fullmatch(name) is not None
