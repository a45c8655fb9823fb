"""Checks TLS files before the start. Granian reads less than OpenSSL, and its workers would crash on them."""

import base64
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

_CERTIFICATE = re.compile(rb"^-----BEGIN CERTIFICATE-----", re.MULTILINE)
_KEY = re.compile(rb"^-----BEGIN (\w+ )?PRIVATE KEY-----(.*?)-----END", re.MULTILINE | re.DOTALL)
_ALGORITHMS = {  # their object identifiers in DER
    "RSA": "06092a864886f70d010101",
    "P-256": "06082a8648ce3d030107",
    "P-384": "06052b81040022",
    "Ed25519": "06032b6570",
}
_LONGEST_KEY_BYTES = 2400  # RSA of 4,096 bits


@dataclass(frozen=True)
class Tls:
    """A certificate, which may be followed by its chain, and its key, as files in PEM."""

    certificate: Path
    key: Path

    def check(self) -> None:
        """Raise `OSError` unless Granian can serve with these files."""
        if not _CERTIFICATE.search(self.certificate.read_bytes()):
            raise OSError(
                f"no line of {self.certificate} is -----BEGIN CERTIFICATE-----{_hint(self.certificate)}"
            )
        if not (key := _KEY.search(self.key.read_bytes())):
            raise OSError(f"{self.key} has no private key in PEM{_hint(self.key)}")
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.certificate, self.key, self._no_password)
        except ssl.SSLError as error:
            message = f"{self.key} is not the key of {self.certificate}, or one is unfit: {error}"
            raise OSError(message) from error
        der = base64.b64decode(key[2])
        is_known = key[1] == b"RSA " or any(bytes.fromhex(one) in der for one in _ALGORITHMS.values())
        if not is_known or len(der) > _LONGEST_KEY_BYTES:
            raise OSError(f"{self.key} must be a key of {', '.join(_ALGORITHMS)}; RSA of at most 4,096 bits")

    def _no_password(self) -> str:
        raise OSError(f"{self.key} is encrypted")


def _hint(file: Path) -> str:
    return "; save it without a byte order mark" if file.read_bytes().startswith(b"\xef\xbb\xbf") else ""
