"""Upstreams' keys, which are stored encrypted and apart from the definitions."""

from contextlib import suppress

from msgspec import UNSET
from msgspec.structs import replace

from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, InvalidInputError
from saltgate.billing.core.store.registry import SHARE_THE_KEY, check_all_servers_have
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.models import repository
from saltgate.billing.models.schemas import ModelDefinition, StoredModel
from saltgate.billing.models.upstreams import UpstreamConfig


def without_keys(model: ModelDefinition) -> ModelDefinition:
    return replace(model, upstreams=[replace(one, api_key=UNSET) for one in model.upstreams])


def with_stored_key(upstream: UpstreamConfig, token: str | None, cipher: Cipher) -> UpstreamConfig:
    """Raises `ConflictError` if the key cannot be read here."""
    try:
        return replace(upstream, api_key=cipher.decrypt(token)) if token else upstream
    except ConflictError as error:
        raise ConflictError(f"Its api_key cannot be read. {error}") from error


def check_keys_stay(stored: StoredModel, model: ModelDefinition) -> None:
    """Refuses to keep a key for a new URL, which would be a way to see it again."""
    urls = {one.name: one.url for one in stored.definition.upstreams} if stored.definition else {}
    for index, one in enumerate(model.upstreams):
        if one.api_key is UNSET and one.name in stored.api_keys and urls[one.name] != one.url:
            problem = "must be given again with a new URL, or be null: a stored key goes to no other server."
            raise InvalidInputError.of(f"upstreams[{index}].api_key", problem)


async def keys_to_store(
    tx: Transaction, stored: StoredModel, model: ModelDefinition, cipher: Cipher
) -> dict[str, str]:
    """The keys that `model` gives, encrypted, and the stored ones of the members that it gives none for."""
    kept = {one.name for one in model.upstreams if one.api_key is UNSET}
    keys = {name: token for name, token in stored.api_keys.items() if name in kept}
    if given := {one.name: one.api_key for one in model.upstreams if one.api_key}:
        await _check_encryption_key(tx, cipher, model.name)
        keys |= {name: cipher.encrypt(key) for name, key in given.items()}
    return keys


async def _check_encryption_key(tx: Transaction, cipher: Cipher, name: str) -> None:
    """Nothing may be stored under an encryption key that other servers lack."""
    await check_all_servers_have(tx, cipher)
    others = [one for one in (await repository.all_models(tx)).values() if one.name != name and one.api_keys]
    for other in others:
        with suppress(ConflictError):
            cipher.decrypt(next(iter(other.api_keys.values())))
            return
    if others:
        raise ConflictError(
            f"The stored key of {others[0].name!r} was encrypted with a key that is not here. "
            f"{SHARE_THE_KEY} If that key is lost, first set each stored api_key to null."
        )
