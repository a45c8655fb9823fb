"""OpenID Connect's code flow. Import it on first use, since Authlib and httpx are slow to load.

A provider's configuration and keys are fetched for each sign-in, so a new key works at once and a withdrawn
one never. Errors do not quote its answers.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import httpx
import msgspec
from authlib.oauth2.rfc6749.parameters import prepare_grant_uri
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from authlib.oidc.core import CodeIDToken
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from saltgate.billing.core.errors import ConflictError, ForbiddenError
from saltgate.billing.core.networks import Network
from saltgate.billing.core.public_http import NotPublicError, public_client, tls_context
from saltgate.billing.users.oidc.accounts import Claims, claim_at
from saltgate.billing.users.oidc.settings import checked_provider_url
from saltgate.billing.users.oidc.state import Attempt
from saltgate.billing.users.schemas import Provider

T = TypeVar("T")

_ALGORITHMS = [
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
    "Ed25519",
]
_SECONDS = 10
_LEEWAY_SECONDS = 60
_MOST_BYTES = 256 * 1024
_MOST_KEYS = 50


class _Configuration(msgspec.Struct):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    userinfo_endpoint: str | None = None
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)


class _Tokens(msgspec.Struct):
    id_token: str
    access_token: str


class _Keys(msgspec.Struct):
    keys: Annotated[list[Any], msgspec.Meta(max_length=_MOST_KEYS)]


@dataclass(frozen=True)
class ProviderClient:
    _http: httpx.AsyncClient
    _provider: Provider
    _configuration: _Configuration
    _redirect_uri: str

    def authorization_url(self, attempt: Attempt, email: str) -> str:
        return prepare_grant_uri(
            self._configuration.authorization_endpoint,
            self._provider.client_id,
            "code",
            self._redirect_uri,
            list(dict.fromkeys(["openid", "email", *self._provider.scopes])),
            attempt.state,
            nonce=attempt.nonce,
            code_challenge=create_s256_code_challenge(attempt.verifier),
            code_challenge_method="S256",
            login_hint=email,
        )

    async def claims_for(self, attempt: Attempt, code: str, client_secret: str, now: datetime) -> Claims:
        """Redeem the code, and return the claims of the checked ID token, filled out from UserInfo."""
        tokens = await self._redeem(attempt, code, client_secret)
        keys = await _fetch(self._http, _Keys, "keys", self._configuration.jwks_uri)
        claims = self._checked(tokens, keys, attempt, now)
        has_address = "email" in claims and not {"email_verified", "xms_edov"}.isdisjoint(claims)
        has_roles = not self._provider.roles or claim_at(claims, self._provider.role_claim) is not None
        if (has_address and has_roles) or not (url := self._configuration.userinfo_endpoint):
            return claims
        bearer = {"authorization": f"Bearer {tokens.access_token}"}
        more = await _fetch(self._http, dict[str, Any], "UserInfo", url, headers=bearer)
        addresses = {str(one["email"]).lower() for one in (claims, more) if "email" in one}
        if more.get("sub") != claims["sub"] or len(addresses) > 1:
            raise ForbiddenError("The provider's UserInfo is of somebody else than its ID token.")
        return more | claims

    async def _redeem(self, attempt: Attempt, code: str, secret: str) -> _Tokens:
        client_id, url = self._provider.client_id, self._configuration.token_endpoint
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": attempt.verifier}
        form["redirect_uri"] = self._redirect_uri
        if "client_secret_basic" in self._configuration.token_endpoint_auth_methods_supported:
            auth = quote(client_id, safe=""), quote(secret, safe="")
            return await _fetch(self._http, _Tokens, "token", url, data=form, auth=auth)
        form |= {"client_id": client_id, "client_secret": secret}
        return await _fetch(self._http, _Tokens, "token", url, data=form)

    def _checked(self, tokens: _Tokens, keys: _Keys, attempt: Attempt, now: datetime) -> dict[str, Any]:
        registry = JWSRegistry(algorithms=_ALGORITHMS, strict_check_header=False)
        expected = {"client_id": self._provider.client_id, "nonce": attempt.nonce}
        try:
            token = jwt.decode(tokens.id_token, KeySet.import_key_set({"keys": keys.keys}), registry=registry)
            claims = CodeIDToken(
                token.claims,
                token.header,
                {"iss": {"essential": True, "value": self._provider.issuer}, "exp": {"essential": True}},
                expected | {"access_token": tokens.access_token},
            )
            claims.validate(int(now.timestamp()), _LEEWAY_SECONDS)
        except JoseError as error:
            cause = f"{error.error} {getattr(error, 'claim', '')}".strip().replace("_", " ")
            raise ForbiddenError(f"The provider's ID token was refused: {cause}.") from error
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise ForbiddenError("The provider's ID token was refused: it or a key is malformed.") from error
        return dict(claims)


@asynccontextmanager
async def connected(
    provider: Provider, redirect_uri: str, allowed: Sequence[Network]
) -> AsyncIterator[ProviderClient]:
    """A client with the provider's configuration. A tenant's reaches public and `allowed` addresses only."""
    is_tenants = provider.tenant_id is not None
    http = public_client(allowed) if is_tenants else httpx.AsyncClient(timeout=_SECONDS, verify=tls_context())
    async with http:
        url = f"{provider.issuer.rstrip('/')}/.well-known/openid-configuration"
        configuration = await _fetch(http, _Configuration, "configuration", url)
        if configuration.issuer != provider.issuer:
            problem = f"names another issuer than {provider.issuer}. They must be equal, to the last slash."
            raise ConflictError(f"The provider's configuration {problem}")
        checked_provider_url(configuration.authorization_endpoint, "The provider's URL for signing in")
        yield ProviderClient(http, provider, configuration, redirect_uri)


async def _fetch(http: httpx.AsyncClient, schema: type[T], what: str, url: str, **options: Any) -> T:
    url = checked_provider_url(url, f"The provider's URL for its {what}")
    method, failure = "POST" if "data" in options else "GET", f"The provider did not give its {what}"
    # Never decompressed, so that the bound is on what is held.
    options["headers"] = {"accept-encoding": "identity", **options.get("headers", {})}
    try:
        async with asyncio.timeout(_SECONDS), http.stream(method, url, **options) as response:
            if response.status_code != httpx.codes.OK:
                advice = " Check the client ID and secret, or start again." if method == "POST" else ""
                raise ConflictError(f"{failure}: it answered with status {response.status_code}.{advice}")
            body = bytearray()
            async for chunk in response.aiter_raw():
                if len(body := body + chunk) > _MOST_BYTES:
                    raise ConflictError(f"{failure}: its answer has over {_MOST_BYTES // 1024} KiB.")
        return msgspec.json.decode(body, type=schema)
    except NotPublicError as error:
        raise ConflictError(f"{failure}: {error}.") from error
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        raise ConflictError(f"{failure}: it could not be reached ({type(error).__name__}).") from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ConflictError(f"{failure}: its answer is not what OpenID Connect prescribes.") from error
