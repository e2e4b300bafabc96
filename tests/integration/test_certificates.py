"""The TLS options of a URL, which the broker and its management API share."""

import datetime
import ipaddress
import ssl

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from yarl import URL

from tests.support.web import serving
from twopool import AccessRefused
from twopool.broker.management import Management, NoManagement
from twopool.broker.session import RabbitSession

PEM = serialization.Encoding.PEM


def queues(port, query, host="127.0.0.1"):
    return Management((URL(f"https://{host}:{port}/?{query}"),), "/").queues()


def test_the_management_api_gets_the_client_certificate(tmp_path):
    authority, server = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(server)
    server.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path("ca.pem")
    ours = authority.issue_cert("shop")
    ours.cert_chain_pems[0].write_to_path("cert.pem")
    ours.private_key_pem.write_to_path("key.pem")

    with serving(lambda *_: (200, ["q"]), tls=server) as port:
        assert queues(port, "cafile=ca.pem&certfile=cert.pem&keyfile=key.pem") == ["q"]
        for query, text in (
            ("cafile=ca.pem", "management API"),  # its alert races with the end of the connection
            ("certfile=cert.pem&keyfile=key.pem", "is not trusted"),
            ("cafile=ca.pem&certfile=none.pem", "does not exist"),
            ("cafile=ca.pem&certfile=cert.pem", "is not usable"),
        ):
            with pytest.raises(NoManagement, match=text):
                queues(port, query)


def issue(name, key, issuer_key, extension):
    """With no key usage and no key identifiers, as short guides make them."""
    now = datetime.datetime.now(datetime.UTC)
    subject, issuer = (x509.Name.from_rfc4514_string(f"CN={each}") for each in (name, "CA"))
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(1))
        .not_valid_after(now + datetime.timedelta(1))
        .add_extension(extension, critical=False)
        .sign(issuer_key, hashes.SHA256())
        .public_bytes(PEM)
    )


@pytest.fixture
def lax_port(tmp_path, monkeypatch):
    """A server with such certificates, and a client as strict as that of Python 3.13."""
    create = ssl.create_default_context

    def strict(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    secret = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "ca.pem").write_bytes(
        issue("CA", ca_key, ca_key, x509.BasicConstraints(True, None))
    )
    (tmp_path / "server.pem").write_bytes(issue("server", key, ca_key, names) + secret)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain("server.pem")
    with serving(lambda *_: (200, ["q"]), tls=server) as port:
        yield port


async def test_a_certificate_that_fails_only_strict_checks_says_what_to_do(lax_port):
    with pytest.raises(NoManagement, match="add x509_strict=false to the URL"):
        queues(lax_port, "cafile=ca.pem")
    with pytest.raises(AccessRefused, match="add x509_strict=false to the URL"):
        await RabbitSession([URL(f"amqps://127.0.0.1:{lax_port}/?cafile=ca.pem")], "test").connect()
    assert queues(lax_port, "cafile=ca.pem&x509_strict=false") == ["q"]


def test_without_strict_checks_the_chain_and_the_host_name_are_still_verified(lax_port):
    with pytest.raises(NoManagement, match="is not trusted"):
        queues(lax_port, "x509_strict=false")
    with pytest.raises(NoManagement, match="Hostname mismatch"):
        queues(lax_port, "cafile=ca.pem&x509_strict=false", host="localhost")
