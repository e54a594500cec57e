"""Self-signed certificates. There is no authority: each side holds the very certificates that it trusts."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from ..core.errors import InputError

_VALID = timedelta(days=5 * 365)


@dataclass(frozen=True)
class Credentials:
    folder: Path
    name: str

    @property
    def certificate(self) -> Path:
        return self.folder / f"{self.name}.pem"

    @property
    def key(self) -> Path:
        return self.folder / f"{self.name}.key"

    def create(self, common_name: str) -> None:
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
        # Valid since yesterday, for hosts whose clocks are behind.
        dates = now - timedelta(days=1), now + _VALID
        builder = x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *dates)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.key.unlink(missing_ok=True)
        with os.fdopen(os.open(self.key, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        self.certificate.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM))

    def read(self) -> x509.Certificate:
        try:
            parsed = x509.load_pem_x509_certificate(self.certificate.read_bytes())
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is no PEM certificate"
            raise InputError(
                f"{self.certificate} cannot be read ({cause}). Get it from {self.name}, who makes it with "
                "`pyfedpriv mpc certificates`."
            ) from error
        if parsed.not_valid_after_utc < datetime.now(UTC):
            raise InputError(f"{self.certificate} has expired. {self.name} must make a new one, and hand it round.")
        return parsed

    def der(self) -> bytes:
        return self.read().public_bytes(Encoding.DER)

    def fingerprint(self) -> str:
        return self.read().fingerprint(hashes.SHA256()).hex(":").upper()
