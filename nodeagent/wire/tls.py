"""What both ends agree on about TLS. A token ends with the SHA-256 of the fleet's CA, so first contact is verified too.

The heavy imports are made where they are used: most commands need none of them.
"""

from nodeagent.errors import RefusedError, UnavailableError

# The CA serves one fleet, so these fixed names tell a coordinator from a node, whatever address either is dialled at.
COORDINATOR_NAME = "coordinator.nodeagent.internal"
AGENT_NAME = "agent.nodeagent.internal"

REVOKED_KEY = "this host's key has been revoked"  # On hearing this, a host that is joining makes another.

SECRET_DIGITS = 48
_PIN_DIGITS = 64
_PATIENCE = 10.0


def pin_of(ca: str) -> str:
    import hashlib
    import ssl

    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(ca)).hexdigest()


def is_pinned(token: str) -> bool:
    return len(token) == SECRET_DIGITS + _PIN_DIGITS


def fetch_ca(address: str, token: str) -> str:
    """The CA that the token pins, from among the certificates that the server shows. Nothing is sent to it."""
    import socket
    import ssl

    if not is_pinned(token):
        raise RefusedError("the token is cut short, or is of a fleet that has no TLS", hint="copy all of it")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    host, _, port = address.rpartition(":")
    try:
        with context.wrap_socket(socket.create_connection((host.strip("[]"), int(port)), _PATIENCE)) as connection:
            chain = connection._sslobj.get_unverified_chain()  # type: ignore[attr-defined]  # Public from Python 3.13.
    except OSError as error:
        message = f"no coordinator answers with TLS at {address}: {error.strerror or error}"
        raise UnavailableError(message, hint="check the address, and the firewall") from None
    for certificate in chain or ():
        if token.endswith(pin_of(ca := str(certificate.public_bytes()))):
            return ca
    raise RefusedError(f"the server at {address} is not of the fleet that made this token", hint="check both")


def new_key() -> str:
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption()).decode()


def certificate_request(key: str) -> str:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    private = serialization.load_pem_private_key(key.encode(), password=None)
    assert isinstance(private, ec.EllipticCurvePrivateKey)
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(private, hashes.SHA256())
    return request.public_bytes(serialization.Encoding.PEM).decode()
