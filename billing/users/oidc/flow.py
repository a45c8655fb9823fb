"""A sign-in through a provider: sending the browser there, and taking it back."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from saltgate.billing.accounts.credentials import hash_secret
from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, ForbiddenError, NotFoundError
from saltgate.billing.core.ids import is_id
from saltgate.billing.core.networks import Network
from saltgate.billing.core.store.database import Database
from saltgate.billing.users import rules, throttle
from saltgate.billing.users.oidc import accounts
from saltgate.billing.users.oidc.settings import encrypted_secret_of, redirect_uri
from saltgate.billing.users.oidc.state import new_attempt, resumed_attempt
from saltgate.billing.users.schemas import Provider, SignIn, SignInClient

if TYPE_CHECKING:
    from saltgate.billing.users.oidc.client import ProviderClient

_CALLS_FROM_NETWORK = 100  # that end in no sign-in, within the throttle's window


@dataclass(frozen=True)
class ProviderSignIn:
    """One browser's sign-in. No transaction is open while the provider is called."""

    database: Database
    cipher: Cipher
    public_url: str
    allowed_networks: Sequence[Network]
    browser_secret: str
    client: SignInClient

    async def begin(self, provider: Provider, email: str, onward: str) -> str:
        """The URL to send the browser to."""
        attempt = new_attempt(self.browser_secret, provider.id, onward, self.database.clock())
        async with await self._connected(provider) as remote:
            return remote.authorization_url(attempt, email)

    async def finish(self, place: str, state: str, code: str) -> tuple[SignIn, str]:
        """Take the answer to the redirect URI that ends in `place`. Also returns the page to go on to."""
        async with self.database.snapshot() as tx:
            is_known = place == rules.OPERATOR or is_id(place)
            provider = await rules.find_provider(tx, place if is_id(place) else None) if is_known else None
            if not provider:
                raise NotFoundError("There is no provider here.")
            encrypted = await encrypted_secret_of(tx, provider)
        attempt = resumed_attempt(self.browser_secret, provider.id, state, tx.now)
        if not code:
            raise ForbiddenError("The provider did not sign you in.")
        try:
            client_secret = self.cipher.decrypt(encrypted)
        except ConflictError as error:
            raise ConflictError(f"The provider's client secret cannot be read. {error}") from error
        async with await self._connected(provider) as remote:
            claims = await remote.claims_for(attempt, code, client_secret, self.database.clock())
        async with self.database.write() as tx:
            secret = await accounts.sign_in(tx, provider, claims, self.client)
            for _call in ("begin", "finish"):
                await throttle.take_back_attempt(tx, self._limits)
        return SignIn(secret, self.client.browser_token), attempt.onward

    @property
    def _limits(self) -> throttle.Limits:
        return {hash_secret(f"provider {self.client.network}"): _CALLS_FROM_NETWORK}

    async def _connected(self, provider: Provider) -> "AbstractAsyncContextManager[ProviderClient]":
        from saltgate.billing.users.oidc.client import connected

        async with self.database.write() as tx:
            await throttle.count_attempt(tx, self._limits, "unfinished sign-ins")
        return connected(provider, redirect_uri(self.public_url, provider.tenant_id), self.allowed_networks)
