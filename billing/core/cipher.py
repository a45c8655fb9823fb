"""Encrypts the secrets that Saltgate must read back. Its key is in no database and so in no backup."""

import base64
import hashlib
import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken

from saltgate.billing.core.errors import ConflictError, InvalidInputError, StoreError

KEY_FILE = "encryption.key"

_SHORTEST_KEY = 32


@dataclass(frozen=True)
class Cipher:
    """Uses the key that was `given`, or else one in the data folder, made when it is first needed."""

    data_dir: Path
    given: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.given and len(self.given) < _SHORTEST_KEY:
            raise InvalidInputError(
                f"SALTGATE_ENCRYPTION_KEY must have at least {_SHORTEST_KEY} characters; "
                "`openssl rand -hex 32` makes one"
            )

    def encrypt(self, secret: str) -> str:
        return _fernet(self.given or self._stored_key() or self._new_key()).encrypt(secret.encode()).decode()

    def decrypt(self, token: str) -> str:
        """Raises `ConflictError` if neither the given key nor the stored one made the token."""
        for key in filter(None, (self.given, self._stored_key())):
            with suppress(InvalidToken):
                return _fernet(key).decrypt(token).decode()
        raise ConflictError(
            "It was encrypted with another key. Set SALTGATE_ENCRYPTION_KEY to that key, or to the text of "
            f"{KEY_FILE} in the data folder where it was stored."
        )

    @property
    def _file(self) -> Path:
        return self.data_dir.expanduser() / KEY_FILE

    def _stored_key(self) -> str | None:
        try:
            return self._file.read_text().strip()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(f"cannot read {self._file}: {error.strerror}") from error

    def _new_key(self) -> str:
        """Of workers that make one together, the first to link its file wins."""
        try:
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self._file.parent) as new, suppress(FileExistsError):
                print(secrets.token_hex(32), file=new, flush=True)
                os.fsync(new.fileno())
                os.link(new.name, self._file)
            return self._file.read_text().strip()
        except OSError as error:
            raise StoreError(f"cannot write {self._file}: {error.strerror}") from error


def _fernet(key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))
