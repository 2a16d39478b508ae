"""The part of the users' gRPC service that is about tokens and joining."""

from collections.abc import AsyncIterator

from nodeagent.coordinator.access import caller
from nodeagent.coordinator.enrolment import Enrolment
from nodeagent.coordinator.fleet import Fleet
from nodeagent.coordinator.keyring import Keyring
from nodeagent.errors import NotFoundError, RefusedError
from nodeagent.model.status import Credential, Role
from nodeagent.wire.convert import to_wire
from nodeagent.wire.server import Context
from nodeagent.wire.v1 import coordinator_pb2 as pb

_PEOPLE = (Role.ADMIN, Role.MEMBER)
_NO_TLS = RefusedError("this fleet has no TLS, so no host can join it", hint="nodeagent init")


class CredentialService:
    def __init__(self, fleet: Fleet, keyring: Keyring, enrolment: Enrolment | None) -> None:
        self._fleet, self._keyring, self._enrolment = fleet, keyring, enrolment
        self.address = ""  # Where users reach this service, once it listens.

    async def CreateToken(self, request: pb.CreateTokenRequest, context: Context) -> pb.CreateTokenResponse:
        role = next((role for role in Role if pb.Role.Value(f"ROLE_{role.name}") == request.role), None)
        if role is None:
            raise RefusedError("a token needs a role")
        if role is Role.JOIN and self._enrolment is None:
            raise _NO_TLS
        lifetime = request.lifetime if request.HasField("lifetime") else None
        token, made = self._keyring.create_token(role, request.user if role in _PEOPLE else caller().name, lifetime)
        caller().notes["made"] = _described(made)
        return pb.CreateTokenResponse(token=token, credential=to_wire(pb.Credential, made), address=self.address)

    async def ListCredentials(self, request: pb.ListRequest, context: Context) -> AsyncIterator[pb.Credential]:
        for credential in self._visible():
            yield to_wire(pb.Credential, credential)

    async def RevokeCredentials(
        self, request: pb.RevokeCredentialsRequest, context: Context
    ) -> AsyncIterator[pb.Credential]:
        def is_meant(each: Credential) -> bool:
            return each.id == request.id or each.name == (request.node if each.role is Role.NODE else request.user)

        if not (meant := list(filter(is_meant, self._visible()))):
            raise NotFoundError("there is no such token or node for you to revoke", hint="nodeagent token list")
        own = caller().credential
        caller().notes["revoked"] = ", ".join(map(_described, meant))
        # The caller's own goes last, or they would not be told.
        self._keyring.revoke(each for each in meant if each != own)
        for credential in meant:
            if credential.role is Role.NODE:
                self._fleet.disconnect(credential.name)
        try:
            for credential in meant:
                yield to_wire(pb.Credential, credential)
        finally:
            self._keyring.revoke([own] if own in meant else [])

    async def JoinNode(self, request: pb.JoinNodeRequest, context: Context) -> pb.JoinNodeResponse:
        caller().notes["node"] = request.name
        if self._enrolment is None:
            raise _NO_TLS
        certificate = self._enrolment.join(request.name, request.certificate_request)
        return pb.JoinNodeResponse(certificate=certificate, port=self._enrolment.port)

    def _visible(self) -> list[Credential]:
        who = caller()
        return [e for e in self._keyring.all() if who.is_admin or (e.role is Role.MEMBER and e.name == who.name)]


def _described(credential: Credential) -> str:
    return f"{credential.id} ({credential.role} {credential.name})"
