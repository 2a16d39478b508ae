"""Who holds which credential. Of a token only the hash is kept, and of a node's key the fingerprint."""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import replace

from nodeagent.coordinator.store import Store
from nodeagent.errors import RefusedError, UnknownCallerError
from nodeagent.model.spec import MAX_SECONDS
from nodeagent.model.status import Credential, Role
from nodeagent.wire.tls import REVOKED_KEY, SECRET_DIGITS

_REVOKED = 0.0  # As a time of expiry.
_JOIN_LIFETIME = 3600.0
_MAX_CREDENTIALS = 100_000


class Keyring:
    def __init__(self, store: Store, owner: str, owners_token: str, pin: str) -> None:
        """The token in the state folder is the `owner`'s, and is an admin's that cannot be revoked."""
        self._store, self._pin = store, pin
        self._by_digest = store.credentials()
        self.owner = Credential("state-folder", Role.ADMIN, owner, 0.0)
        self._owners_digest = _digest(owners_token)

    def holder_of_token(self, token: str) -> Credential:
        digest = _digest(token)
        found = self.owner if digest == self._owners_digest else self._by_digest.get(digest)
        if found is None or found.role is Role.NODE or found.expires_at == _REVOKED:
            raise UnknownCallerError("the token is missing or wrong, or has been revoked", "a new one from an admin")
        if not _is_good(found):
            raise UnknownCallerError("the token has expired", hint="a new one from an admin: nodeagent token create")
        return found

    def holder_of_key(self, fingerprint: str) -> Credential:
        if (found := self._by_digest.get(fingerprint)) is None or found.role is not Role.NODE or not _is_good(found):
            raise UnknownCallerError("this node's certificate has been revoked", hint="nodeagent join, with a token")
        return found

    def all(self) -> list[Credential]:
        return list(filter(_is_good, self._by_digest.values()))

    def create_token(self, role: Role, name: str, lifetime: float | None) -> tuple[str, Credential]:
        if role is Role.NODE:
            raise RefusedError("a node holds a certificate, and not a token", hint="a join token")
        if not re.fullmatch(r"[A-Za-z0-9_][\w.@-]{0,63}", name, re.ASCII):
            raise RefusedError(f"{name[:80]!r} cannot name a user", hint="the name of their Unix account")
        if lifetime is not None and not 1 <= lifetime <= MAX_SECONDS:
            raise RefusedError("--expires must be between 1s and 366d")
        lifetime = lifetime or (_JOIN_LIFETIME if role is Role.JOIN else None)
        token = secrets.token_hex(SECRET_DIGITS // 2) + self._pin
        return token, self._add(_digest(token), role, name, lifetime)

    def add_node(self, name: str, fingerprint: str) -> None:
        """A join token is not enough to take the place of a node that has joined."""
        if (known := self._by_digest.get(fingerprint)) is not None:
            if not _is_good(known):
                raise RefusedError(REVOKED_KEY)
            if (known.role, known.name) != (Role.NODE, name):
                hint = f"--name {known.name}, or first: nodeagent token revoke --node {known.name}"
                raise RefusedError(f"this host has already joined as {known.name}", hint)
        elif any(each.role is Role.NODE and each.name == name for each in self.all()):
            hint = f"another --name or, if this host replaces it: nodeagent token revoke --node {name}"
            raise RefusedError(f"another host has already joined as {name}", hint)
        else:
            self._add(fingerprint, Role.NODE, name, None)

    def revoke(self, credentials: Iterable[Credential]) -> None:
        """They stay on record, or a node's stolen key would be good again as soon as its host had joined again."""
        ids = {each.id for each in credentials}
        revoked = {
            digest: replace(each, expires_at=_REVOKED) for digest, each in self._by_digest.items() if each.id in ids
        }
        self._store.save_credentials(revoked)
        self._by_digest |= revoked

    def _add(self, digest: str, role: Role, name: str, lifetime: float | None) -> Credential:
        if len(self._by_digest) >= _MAX_CREDENTIALS:
            raise RefusedError(f"a fleet has at most {_MAX_CREDENTIALS} tokens and nodes")
        now = time.time()
        credential = Credential(secrets.token_hex(6), role, name, now, lifetime and now + lifetime)
        self._store.save_credentials({digest: credential})
        self._by_digest[digest] = credential
        return credential


def _is_good(credential: Credential) -> bool:
    return credential.expires_at is None or credential.expires_at > time.time()


def _digest(token: str) -> str:
    """A token is random, so a fast hash guards it as well as a slow one would."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
