"""Keeps jobs' secrets unreadable in the database, and so in its backups, to whoever lacks the key beside it."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from nodeagent.errors import RefusedError
from nodeagent.model import codec
from nodeagent.statedir import write_atomically

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_NONCE_BYTES = 12


class Vault:
    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file

    def seal(self, secrets: Mapping[str, str], job_id: str) -> str:
        if not secrets:
            return "{}"
        if not self._key_file.exists():
            write_atomically(self._key_file, os.urandom(32).hex() + "\n", durable=True)
        nonce = os.urandom(_NONCE_BYTES)
        sealed = self._cipher().encrypt(nonce, codec.dumps(secrets).encode(), job_id.encode())
        return base64.b64encode(nonce + sealed).decode()

    def unseal(self, text: str, job_id: str) -> dict[str, str]:
        if text.startswith("{"):  # There are none, or they are from before secrets were sealed.
            return codec.loads(dict[str, str], text)
        from cryptography.exceptions import InvalidTag

        raw = base64.b64decode(text)
        try:
            plain = self._cipher().decrypt(raw[:_NONCE_BYTES], raw[_NONCE_BYTES:], job_id.encode())
        except (InvalidTag, FileNotFoundError, ValueError):
            message = f"the secrets of job {job_id} cannot be read: {self._key_file} is missing, or is another fleet's"
            raise RefusedError(message, hint="copy it from where the database was made") from None
        return codec.loads(dict[str, str], plain)

    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # Most fleets' starts need not wait for it.

        return AESGCM(bytes.fromhex(self._key_file.read_text()))
