"""A fleet's certificate authority, its server's certificate and its devices' public keys."""

import datetime
import ipaddress
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec

from fedet.errors import ConfigError

_PEM = forms.Encoding.PEM
_AUTHORITY = x509.Name.from_rfc4514_string("CN=fedet fleet CA")
_SIGNS_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)


def new_authority() -> tuple[bytes, bytes]:
    """Its private key and its certificate, which outlasts the devices."""
    key = ec.generate_private_key(ec.SECP256R1())
    extensions = x509.BasicConstraints(ca=True, path_length=0), _SIGNS_CERTIFICATES
    return _private(key), _signed(key, _AUTHORITY, key, 50 * 365, *extensions)


def new_certificate(authority_key: bytes, authority: bytes, host: str) -> bytes:
    """A server's private key and certificate, good for 90 days."""
    signer, key = (
        forms.load_pem_private_key(authority_key, None),
        ec.generate_private_key(ec.SECP256R1()),
    )
    if x509.load_pem_x509_certificate(authority).public_key() != signer.public_key():
        raise ValueError("they do not belong together")
    try:
        name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        name = x509.DNSName(host)
    names = x509.SubjectAlternativeName([name, x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    use = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])
    subject = x509.Name.from_rfc4514_string("CN=SuperLink")
    return _private(key) + _signed(signer, subject, key, 90, names, use)


def public_line(private_key: bytes) -> bytes:
    """The public half of a device's key, as in a .pub file."""
    key = forms.load_ssh_private_key(private_key, None).public_key()
    return key.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH)


def read_public(line: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = forms.load_ssh_public_key(line.removeprefix(b"\xef\xbb\xbf").strip())
    except (UnsupportedAlgorithm, ValueError):
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ConfigError(
            "--public-key must name a public ECDSA key in OpenSSH's format, as `fedet fleet key` "
            "or `ssh-keygen -t ecdsa` makes it."
        )
    return key


def _private(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())


def _signed(signer: Any, subject: x509.Name, key: Any, days: int, *extensions: Any) -> bytes:
    now, public = datetime.datetime.now(datetime.UTC), key.public_key()
    span = now - datetime.timedelta(days=1), now + datetime.timedelta(days=days)
    builder = x509.CertificateBuilder(
        _AUTHORITY, subject, public, x509.random_serial_number(), *span
    )
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(public),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
        *extensions,
    ):
        is_critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, is_critical)
    return builder.sign(signer, hashes.SHA256()).public_bytes(_PEM)
