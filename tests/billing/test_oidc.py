import asyncio
import base64
import json
from dataclasses import replace
from ipaddress import ip_network

import dns.asyncresolver
import dns.message
import dns.rrset
import pyotp
import pytest
from joserfc import jwt
from joserfc.jwk import OctKey
from sqlalchemy import select

from saltgate.billing.core.cipher import Cipher
from saltgate.billing.core.errors import ConflictError, ForbiddenError, InvalidInputError, NotFoundError
from saltgate.billing.core.store.columns import metadata
from saltgate.billing.users import codes, repository, resets, rules, service, sessions
from saltgate.billing.users.oidc import domains, settings
from saltgate.billing.users.oidc.flow import ProviderSignIn
from saltgate.billing.users.oidc.schemas import ProviderSettings
from saltgate.billing.users.schemas import NewUser, SignInClient, UserAccount
from tests.support.mail import PUBLIC_URL, link_in, text_of
from tests.support.openid import CLIENT_ID, CLIENT_SECRET, new_key, running_issuer

HERE = SignInClient("192.0.2.1", "192.0.2.1", "")
ROLES = {"admins": "owner", "finance": "billing"}


class Company:
    """A tenant with a provider for acme.test."""

    def __init__(self, books, issuer, cipher, tenant_id):
        self.books, self.issuer, self.cipher, self.id = books, issuer, cipher, tenant_id
        allowed = [ip_network("127.0.0.1")]
        self.flow = ProviderSignIn(books.database, cipher, "https://llm.test", allowed, "browser", HERE)

    async def set_up(self, **changes):
        usual = {"issuer": self.issuer.url, "client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
        given = ProviderSettings(**usual | {"domains": ["acme.test"], "roles": ROLES} | changes)
        self.provider, warnings = await self.books.warned(settings.set_provider, self.id, given, self.cipher)
        return warnings

    async def leave(self, **claims):
        url = await self.flow.begin(self.provider, "ada@acme.test", "/console/usage")
        return self.issuer.authorize(url, self.books.now, **{"groups": ["admins"]} | claims)

    async def secret_of(self, **claims):
        signed_in, onward = await self.flow.finish(self.id, *await self.leave(**claims))
        assert onward == "/console/usage"
        return signed_in.secret

    async def sign_in(self, **claims):
        session = await self.books.do(repository.find_session, await self.secret_of(**claims))
        return await self.books.do(repository.get_user, session.user_id)

    async def user_with_password(self, email, tenant_id):
        link = await self.books.do(service.invite_user, NewUser(email, "owner", tenant_id))
        return UserAccount(await self.books.do(service.use_link, link.token, "", "hash"), "hash")


@pytest.fixture
async def acme(books, tmp_path):
    with running_issuer() as issuer:
        company = Company(books, issuer, Cipher(tmp_path), (await books.caller()).tenant.id)
        await company.set_up()
        await books.do(domains.confirm_domain, company.id, "acme.test")
        yield company


def unsigned(header, claims):
    parts = (json.dumps(one).encode() for one in (header | {"alg": "none"}, claims))
    return "".join(f"{base64.urlsafe_b64encode(one).decode().rstrip('=')}." for one in parts)


def with_shared_secret(header, claims):
    return jwt.encode(header | {"alg": "HS256"}, claims, OctKey.import_key(CLIENT_SECRET))


@pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")
async def test_a_token_with_any_fault_lets_nobody_in(books, acme):
    acme.issuer.user_info = {"sub": "ada"}
    for fault, cause in (
        ({"iss": "https://other.test"}, "iss"),
        ({"aud": "other"}, "aud"),
        ({"aud": "other", "azp": CLIENT_ID}, "aud"),
        ({"aud": [CLIENT_ID, "other"], "azp": "other"}, "azp"),
        ({"nonce": "other"}, "nonce"),
        ({"nonce": None}, "nonce"),
        ({"exp": int(books.now.timestamp()) - 61}, "expired"),
        ({"exp": None}, "exp"),
        ({"sign": lambda header, claims: jwt.encode(header, claims, new_key())}, "signature"),
        ({"sign": unsigned}, "ID token"),
        ({"sign": with_shared_secret}, "algorithm"),
        ({"sign": lambda *_: "no token"}, "ID token"),
        ({"email_verified": False}, "verified"),
        ({"email_verified": "false"}, "verified"),
        ({"email_verified": None}, "verified"),
        ({"email": None}, "no email"),
        ({"email": "ada@other.test"}, "domain"),
        ({"email": "ada@sub.acme.test"}, "domain"),
        ({"email": "ada@other.test@acme.test"}, "no email"),
        ({"email": "\N{KELVIN SIGN}ay@acme.test"}, "no email"),
        ({"groups": ["others", {}]}, "no role"),
    ):
        with pytest.raises(ForbiddenError, match=cause):
            await acme.sign_in(**fault)
    assert await books.do(repository.list_users, acme.id) == []
    acme.issuer.key = new_key("second")
    assert (await acme.sign_in()).email == "ada@acme.test"

    acme.issuer.user_info = {
        "sub": "bo",
        "email": "bo@acme.test",
        "email_verified": True,
        "groups": "finance",
    }
    thin = dict.fromkeys(("email", "email_verified", "groups"))
    with pytest.raises(ForbiddenError, match="somebody else"):
        await acme.sign_in(sub="cy", **thin)
    assert (await acme.sign_in(sub="bo", **thin)).role == "billing"


@pytest.mark.parametrize("new_database_url", ["sqlite"], indirect=True, scope="session")
async def test_an_answer_counts_only_in_time_in_its_browser_and_from_a_provider_that_may_be_reached(
    books, acme
):
    other = Company(books, acme.issuer, acme.cipher, (await books.caller()).tenant.id)
    await other.set_up()
    answer = await acme.leave()
    for flow, place in ((replace(acme.flow, browser_secret="other"), acme.id), (acme.flow, other.id)):
        with pytest.raises(ForbiddenError, match="another browser"):
            await flow.finish(place, *answer)
    books.advance(minutes=10)
    with pytest.raises(ForbiddenError, match="has ended"):
        await acme.flow.finish(acme.id, *answer)

    acme.issuer.paths.clear()
    with pytest.raises(ConflictError, match="no public address"):
        await replace(acme.flow, allowed_networks=[]).begin(acme.provider, "ada@acme.test", "")
    assert acme.issuer.paths == []
    usual = acme.issuer.configuration
    for change, cause in (
        ({"issuer": "https://other.test"}, "another issuer"),
        ({"authorization_endpoint": "javascript:void(0)"}, "must be a URL"),
        ({"padding": "x" * 300_000}, "256 KiB"),
    ):
        acme.issuer.configuration = usual | change
        with pytest.raises((ConflictError, InvalidInputError), match=cause):
            await acme.leave()


async def test_accounts_are_the_tenants_own_bound_to_their_subject_with_the_role_of_each_sign_in(books, acme):
    elsewhere = [
        await acme.user_with_password("ada@acme.test", one)
        for one in (None, (await books.caller()).tenant.id)
    ]
    ada = await acme.sign_in(groups=["finance", "admins"], email="Ada@ACME.test")
    assert (ada.tenant_id, ada.role, ada.email) == (acme.id, "owner", "ada@acme.test")
    assert [await books.do(repository.list_sessions, one.user.id) for one in elsewhere] == [[], []]
    with pytest.raises(ForbiddenError, match="leave no owner"):
        await acme.sign_in(groups=["finance"])
    with pytest.raises(ForbiddenError, match="somebody else's"):
        await acme.sign_in(sub="newcomer")
    bo = await acme.user_with_password("bo@acme.test", acme.id)
    assert (await acme.sign_in(sub="bo", email="bo@acme.test")).id == bo.user.id
    with pytest.raises(ForbiddenError, match="somebody else's"):
        await acme.sign_in(email="bo@acme.test")
    renamed = await acme.sign_in(groups=["finance"], email="ada.l@acme.test")
    assert (renamed.id, renamed.role, renamed.email) == (ada.id, "billing", "ada.l@acme.test")
    await acme.set_up(default_role="read_only")
    assert (await acme.sign_in(groups=[])).role == "read_only"

    session, app = await books.do(repository.find_session, await acme.secret_of()), codes.new_app_secret()
    await books.do(codes.enrol, acme.cipher, session, app, pyotp.TOTP(app).at(books.now))
    assert await books.do(repository.find_session, await acme.secret_of()) is None

    assert await acme.set_up(issuer="https://new.test") == ["sessions_end"]
    assert await books.do(repository.list_sessions, ada.id) == []
    async with books.database.read() as tx:
        stored = str([(await tx.connection.execute(select(one))).all() for one in metadata.sorted_tables])
    assert CLIENT_SECRET not in stored
    with pytest.raises(InvalidInputError, match="client_secret"):
        await books.do(
            settings.set_provider,
            acme.id,
            ProviderSettings(acme.issuer.url, CLIENT_ID, ["acme.test"], roles=ROLES),
            acme.cipher,
        )


async def test_passwords_end_only_while_an_owner_is_known_to_get_in_through_the_provider(books, acme):
    require = rules.RulesChange(requires_provider=True)
    with pytest.raises(ConflictError, match="no provider"):
        await books.do(rules.change_rules, None, require)
    assert (await books.warned(rules.change_rules, acme.id, require))[1] == ["untested"]
    ada = await acme.sign_in(groups=["finance"])
    bo = await acme.user_with_password("bo@acme.test", acme.id)
    with_password = await books.do(sessions.start_session, bo, HERE)
    await acme.sign_in()
    assert await books.do(repository.find_session, with_password.secret) is None
    for method in ("password", "link"):
        with pytest.raises(ForbiddenError, match="takes no password"):
            await books.do(sessions.start_session, bo, HERE, method)

    assert await acme.set_up(client_secret="mistyped") == ["passwords_on"]
    with pytest.raises(ConflictError, match="client ID and secret"):
        await acme.sign_in()
    assert await books.do(sessions.start_session, bo, HERE)
    await books.do(service.remove_user, bo.user.id)
    with pytest.raises(ConflictError, match="No owner has a password"):
        async with books.database.write(ada.actor) as tx:
            await settings.remove_provider(tx, acme.id)
    assert "no_password" in (await books.warned(settings.remove_provider, acme.id))[1]
    assert not (await books.do(rules.get_rules, acme.id)).requires_provider


class NameServer(asyncio.DatagramProtocol):
    text = "unrelated"

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, address):
        answer = dns.message.make_response(dns.message.from_wire(data))
        answer.answer.append(dns.rrset.from_text("_saltgate.acme.test.", 0, "IN", "TXT", f'"{self.text}"'))
        self.transport.sendto(answer.to_wire(), address)


async def test_a_claimed_domain_counts_only_once_its_own_record_is_found(books, acme, monkeypatch):
    loop = asyncio.get_running_loop()
    transport, names = await loop.create_datagram_endpoint(NameServer, local_addr=("127.0.0.1", 0))
    resolver = dns.asyncresolver.Resolver(configure=False)
    resolver.nameservers, resolver.port = ["127.0.0.1"], transport.get_extra_info("sockname")[1]
    monkeypatch.setattr(dns.asyncresolver, "default_resolver", resolver)

    claimant = Company(books, acme.issuer, acme.cipher, (await books.caller()).tenant.id)
    await claimant.set_up()
    assert await books.do(domains.providers_for, "ada@acme.test") == [acme.provider]
    with pytest.raises(ForbiddenError, match="domain"):
        await claimant.sign_in()
    theirs, claimed = [await books.do(domains.get_domain, one.id, "acme.test") for one in (acme, claimant)]
    names.text = theirs.txt_value
    with pytest.raises(ConflictError, match="no TXT record"):
        await domains.find_proof(claimed)
    names.text = claimed.txt_value
    await books.do(domains.confirm_domain, claimant.id, "acme.test", proof=await domains.find_proof(claimed))
    transport.close()
    assert (await claimant.sign_in()).tenant_id == claimant.id

    for changed in (["other.test"], ["acme.test"]):
        await claimant.set_up(domains=changed)
    assert await books.do(domains.providers_for, "ada@acme.test") == [acme.provider]


async def test_a_reset_link_neither_replaces_the_provider_nor_outlives_its_address(books, acme, post):
    ada = (await acme.user_with_password("ada@acme.test", acme.id)).user
    await acme.sign_in()
    await books.do(rules.change_rules, acme.id, rules.RulesChange(requires_provider=True))
    await books.do(resets.reset_password, await post.reset_token(ada.email), "new")
    with pytest.raises(ForbiddenError, match="takes no password"):
        await books.do(sessions.start_session, UserAccount(ada, "new"), HERE)
    token = await post.reset_token(ada.email)
    assert (await acme.sign_in(email="lovelace@acme.test")).id == ada.id
    with pytest.raises(NotFoundError):
        await books.do(resets.reset_password, token, "newer")


async def test_mails_lead_to_a_provider_that_is_required(books, acme, post):
    await acme.user_with_password("ada@acme.test", acme.id)
    await acme.sign_in()
    await books.do(rules.change_rules, acme.id, rules.RulesChange(requires_provider=True))
    await post.deliver()
    _, warnings = await books.warned(service.invite_user, NewUser("bo@acme.test", "billing", acme.id))
    [invitation] = await post.deliver()
    assert (warnings, link_in(invitation)) == (["passwords_off"], f"{PUBLIC_URL}/console/sign-in/provider")
    await post.reset_token("ada@acme.test")
    assert "no password works" in text_of(post.mailbox.messages[-1])
