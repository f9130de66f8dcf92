"""The local certificate authority, and the TLS settings made from what it issues.

A certificate names its role as the subject's organisational unit and its base URI as its one URI
alternative name. The host of that URI is named too, for clients that know nothing of SDCP.
"""

import contextlib
import functools
import ipaddress
import os
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from filelock import FileLock

from sdcpd.errors import UserError
from sdcpd.private_files import write_private
from sdcpd.transport.identity import BaseUri, Identity, Role

LIFETIME = timedelta(days=365)
CLOCK_SKEW = timedelta(days=1)
RENEWAL_MARGIN = timedelta(days=30)
# An edge box without a clock battery starts in 1970, and its authority must still be valid.
ALWAYS = (datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC))
PEM, DER = serialization.Encoding.PEM, serialization.Encoding.DER


class Authority:
    """Signs the certificates by which the instances of one daemon know each other's roles.

    It is created in `folder` on first use and never replaced, because certificates that it has
    issued may be in use on other hosts.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._certificate_path = folder / "ca.pem"
        with FileLock(folder / "lock", timeout=60):
            # The certificate is written last, so it marks a finished authority.
            is_new = not self._certificate_path.exists()
            try:
                self._key = _read_key(folder / "key.pem", create=is_new)
                if is_new:
                    write_private(self._certificate_path, self._sign_itself().public_bytes(PEM))
                self._certificate = _read_certificate(self._certificate_path)
                _check_authority(self._certificate, self._key)
            except (FileNotFoundError, ValueError) as error:
                raise UserError(
                    f"The certificate authority in {folder} is damaged ({error}). Delete that "
                    "folder to get a new one, then issue any other certificates again."
                ) from None

    def _sign_itself(self) -> x509.Certificate:
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"sdcpd {os.urandom(6).hex()}")])
        builder = self._begin(name, name, self._key.public_key(), ALWAYS, is_authority=True)
        return builder.sign(self._key, hashes.SHA256())

    def issue(
        self, identity: Identity, folder: Path, now: datetime | None = None, is_lasting: bool = True
    ) -> None:
        """Issues a certificate, as ca.pem, cert.pem and key.pem in `folder`.

        A key that is there is kept, so a running instance never reads a pair that does not match.
        """
        now = now or datetime.now(UTC)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.resolve() == self._certificate_path.parent.resolve():
            raise UserError(f"{folder} holds the authority itself; choose another folder.")
        try:
            key = _read_key(folder / "key.pem", not (folder / "key.pem").exists(), is_lasting)
        except ValueError as error:
            raise UserError(f"{folder / 'key.pem'} is not a key of sdcpd's: {error}") from None
        subject = x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, identity.role.value),
                x509.NameAttribute(NameOID.COMMON_NAME, f"sdcpd {identity.role}"),
            ]
        )
        names = [x509.UniformResourceIdentifier(identity.uri), _host_name(identity.uri)]
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        validity = (now - CLOCK_SKEW, now + LIFETIME)
        certificate = (
            self._begin(subject, self._certificate.subject, key.public_key(), validity, False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        write_private(folder / "ca.pem", self._certificate.public_bytes(PEM), is_lasting)
        write_private(folder / "cert.pem", certificate.public_bytes(PEM), is_lasting)

    def renew_if_due(self, identity: Identity, folder: Path) -> None:
        """Issues the certificate again if it is unreadable, not valid now, or soon to expire."""
        now = datetime.now(UTC)
        try:
            held = _read_certificate(folder / "cert.pem")
            if held.not_valid_before_utc <= now < held.not_valid_after_utc - RENEWAL_MARGIN:
                return
        except (FileNotFoundError, ValueError):
            pass
        self.issue(identity, folder, is_lasting=False)

    def _begin(
        self,
        subject: x509.Name,
        issuer: x509.Name,
        key: ec.EllipticCurvePublicKey,
        validity: tuple[datetime, datetime],
        is_authority: bool,
    ) -> x509.CertificateBuilder:
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=is_authority,
            crl_sign=is_authority,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
            .not_valid_before(validity[0])
            .not_valid_after(validity[1])
            .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(signer, critical=False)
        )


class Credentials:
    """Holds one instance's identity and TLS contexts, which trust only its own authority.

    After `refresh`, the next handshake uses a certificate that has been renewed on disk.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._version: tuple[int, int] | None = None
        try:
            self.identity = identity_of(_read_certificate(folder / "cert.pem").public_bytes(DER))
            self.server_context = self._context(ssl.PROTOCOL_TLS_SERVER)
            self.client_context = self._context(ssl.PROTOCOL_TLS_CLIENT)
            self._load_if_changed()
        except (OSError, ValueError) as error:
            raise UserError(
                f"{folder} does not hold usable credentials ({error}). "
                "Write them with `sdcpd cert issue`."
            ) from None

    def _context(self, side: ssl._SSLMethod) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(self._folder / "ca.pem")
        context.set_alpn_protocols(["h2"])
        return context

    def refresh(self) -> None:
        """Loads a renewed certificate, but keeps the old if files are missing or half replaced."""
        with contextlib.suppress(OSError):
            self._load_if_changed()

    def _load_if_changed(self) -> None:
        files = self._folder / "cert.pem", self._folder / "key.pem"
        stat = files[0].stat()
        if self._version != (stat.st_ino, stat.st_mtime_ns):
            # A failed load spoils a context, so the pair is first tried on one that nobody uses.
            trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            for context in (trial, self.server_context, self.client_context):
                context.load_cert_chain(*files)
            self._version = (stat.st_ino, stat.st_mtime_ns)


def identity_of(der: bytes) -> Identity:
    """Returns the role and the one base URI that a certificate names, or raises ValueError."""
    certificate = x509.load_der_x509_certificate(der)
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        raise ValueError("the certificate names no base URI") from None
    (uri,) = names.get_values_for_type(x509.UniformResourceIdentifier)
    (unit,) = certificate.subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
    return Identity(Role(str(unit.value)), str(BaseUri.parse(uri)))


def _host_name(uri: str) -> x509.GeneralName:
    host = BaseUri.parse(uri).host
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _check_authority(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> None:
    """Checks for damage that parses but would fail every handshake. Raises ValueError."""
    try:
        certificate.verify_directly_issued_by(certificate)
    except (InvalidSignature, TypeError, UnsupportedAlgorithm):
        raise ValueError("its certificate's signature is wrong") from None
    if certificate.public_key() != key.public_key():
        raise ValueError("its key is not the one in its certificate")


def _read_certificate(path: Path) -> x509.Certificate:
    try:
        return _parse_certificate(path.read_bytes())
    except x509.InvalidVersion as error:
        raise ValueError(str(error)) from None


# An idle daemon checks its certificates every few seconds.
_parse_certificate = functools.lru_cache(maxsize=64)(x509.load_pem_x509_certificate)


def _read_key(path: Path, create: bool, is_lasting: bool = True) -> ec.EllipticCurvePrivateKey:
    if create:
        new = ec.generate_private_key(ec.SECP256R1())
        encoding = (PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        write_private(path, new.private_bytes(*encoding), is_lasting)
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (TypeError, UnsupportedAlgorithm) as error:
        raise ValueError(str(error)) from None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("it is not an elliptic-curve key")
    return key
