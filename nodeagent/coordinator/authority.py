"""The fleet's private certificate authority."""

import hashlib
import ipaddress
import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from nodeagent.errors import RefusedError
from nodeagent.statedir import write_atomically
from nodeagent.wire.tls import AGENT_NAME, COORDINATOR_NAME, new_key

_CA_DAYS, _SERVER_DAYS, _NODE_DAYS = 20 * 365, 825, 90
_CLOCK_SLACK = timedelta(days=1)
_PEM, _DER = serialization.Encoding.PEM, serialization.Encoding.DER


class Authority:
    def __init__(self, folder: Path, address: str) -> None:
        """Makes the CA on first use, and each time a new certificate for the coordinator at `address`."""
        folder.mkdir(mode=0o700, exist_ok=True)
        ca_file, key_file, self._server_file = folder / "ca.pem", folder / "ca.key", folder / "server.pem"
        if not key_file.exists() and ca_file.exists():
            raise RefusedError(f"{key_file} is missing", hint="restore it: with a new CA, everyone must join again")
        if not key_file.exists():
            write_atomically(key_file, new_key(), durable=True)
        self._key = _private(key_file.read_text())
        self._name = _named(f"nodeagent CA {_fingerprint(self._key.public_key())[:8]}")
        if not ca_file.exists():
            write_atomically(ca_file, self._sign(self._name, self._key.public_key(), _CA_DAYS), durable=True)
        self.certificate = ca_file.read_text()

        key = self._server_key = new_key()
        names = [x509.DNSName(COORDINATOR_NAME), _alternative_name(address)]
        own = self._sign(_named(COORDINATOR_NAME), _private(key).public_key(), _SERVER_DAYS, names)
        self._chain = own + self.certificate  # With the CA, for those who so far know only its pin.
        write_atomically(self._server_file, key + self._chain)

    def grpc_credentials(self, *, for_nodes: bool) -> grpc.ServerCredentials:
        pair = (self._server_key.encode(), self._chain.encode())
        return grpc.ssl_server_credentials([pair], self.certificate.encode() if for_nodes else None, for_nodes)

    def http_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self._server_file)
        return context

    def certify(self, node: str, key: ec.EllipticCurvePublicKey) -> str:
        """As a server, a node has only the name that all agents share: it can never pass for the coordinator."""
        return self._sign(_named(node[:64]), key, _NODE_DAYS, [x509.DNSName(AGENT_NAME)], client=True)

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePublicKey,
        days: int,
        names: list[x509.GeneralName] | None = None,
        *,
        client: bool = False,
    ) -> str:
        """With no `names`, it is the CA's own."""
        now, is_ca = datetime.now(UTC), names is None
        builder = (
            x509.CertificateBuilder(self._name, subject, key, x509.random_serial_number())
            .not_valid_before(now - _CLOCK_SLACK)
            .not_valid_after(now + timedelta(days))
            .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
            .add_extension(_usage(is_ca), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False)
        )
        if names is not None:
            purposes = [ExtendedKeyUsageOID.SERVER_AUTH, *([ExtendedKeyUsageOID.CLIENT_AUTH] if client else [])]
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
            builder = builder.add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM).decode()


def requested_key(pem: str) -> tuple[ec.EllipticCurvePublicKey, str]:
    """The key in a certificate request, and its fingerprint."""
    with suppress(ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        request = x509.load_pem_x509_csr(pem.encode())
        if isinstance(key := request.public_key(), ec.EllipticCurvePublicKey) and request.is_signature_valid:
            return key, _fingerprint(key)
    raise RefusedError("the certificate request must be PKCS #10 in PEM, signed by its own elliptic-curve key")


def certified_key(pem: bytes) -> tuple[ec.EllipticCurvePublicKey, str]:
    """The same, of a certificate that a handshake has already verified."""
    key = x509.load_pem_x509_certificate(pem).public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return key, _fingerprint(key)


def _fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    return hashlib.sha256(key.public_bytes(_DER, serialization.PublicFormat.SubjectPublicKeyInfo)).hexdigest()


def _private(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), password=None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternative_name(address: str) -> x509.GeneralName:
    with suppress(ValueError):
        return x509.IPAddress(ipaddress.ip_address(address))
    return x509.DNSName(address)


def _usage(is_ca: bool) -> x509.KeyUsage:
    unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
    none = dict.fromkeys((*unused, "encipher_only", "decipher_only"), False)
    return x509.KeyUsage(digital_signature=not is_ca, key_cert_sign=is_ca, crl_sign=is_ca, **none)
