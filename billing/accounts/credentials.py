"""Making and hashing the secrets of keys, and deriving cache salts."""

import hashlib
import hmac
import secrets
from functools import lru_cache

TENANT_KEY_PREFIX = "sk-sg-"
ADMIN_KEY_PREFIX = "sk-sg-admin-"


def new_secret(prefix: str) -> str:
    return prefix + secrets.token_hex(24)


def hash_secret(secret: str) -> bytes:
    # A slow hash would add nothing: 192 random bits cannot be guessed.
    return hashlib.sha256(secret.encode()).digest()


@lru_cache(maxsize=4096)
def cache_salt(server_secret: bytes, tenant_id: str, *subdivisions: str) -> bytes:
    """The salt of a tenant's cache. Each of `subdivisions` can only select a part of the space before it."""
    salt = hmac.digest(server_secret, tenant_id.encode(), "sha256")
    for subdivision in subdivisions:
        salt = hmac.digest(salt, subdivision.encode(), "sha256")
    return salt
