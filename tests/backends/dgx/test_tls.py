"""A tenant behind https, as every real one is."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from nodeagent import RayJob, RefusedError
from nodeagent.backends.work import Kind


@pytest.fixture
def tls(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=tenant")
    now, day = datetime.now(UTC), timedelta(days=1)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    draft = draft.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
    (tmp_path / "ca.pem").write_bytes(draft.sign(key, SHA256()).public_bytes(Encoding.PEM))
    (tmp_path / "key.pem").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "ca.pem", tmp_path / "key.pem")
    return context


def test_untrusted_tenant_never_gets_the_secret(world, tenant, tmp_path):
    with pytest.raises(RefusedError, match=r"(?s)is not trusted.*set ca_file"):
        world.executor().list_all()
    with pytest.raises(RefusedError, match="cannot read certificates from the ca_file"):
        world.executor(ca_file=tmp_path / "missing.pem").list_all()
    assert tenant.requests == []


def test_ca_file_serves_both_requests_and_websockets(world, tenant, tmp_path):
    executor = world.executor(nodes=1, ca_file=tmp_path / "ca.pem")
    RayJob("j", executor).start("echo hello; sleep inf")
    assert next(executor.logs(Kind.JOB, "j", follow=True)) == "hello\n"
    assert tenant.count("/logs$")
