import asyncio
from pathlib import Path

import pytest
from sqlalchemy import text

from saltgate.billing.core.errors import ConflictError, InvalidInputError, NotFoundError, TooManyAttemptsError
from saltgate.billing.users import repository, service
from saltgate.billing.users.passwords import hash_password
from saltgate.billing.users.schemas import NewUser, SignInClient
from saltgate.billing.users.sessions import accounts_opened_by, start_session
from saltgate.billing.users.throttle import count_attempt, limits_for
from saltgate.billing.workers.jobs import delete_expired_rows
from saltgate.gateway.store import with_database
from tests.support.commands import said
from tests.support.console import PASSWORD

HERE = SignInClient("192.0.2.1", "192.0.2.1", "")


async def join(books, email, password_hash="hash"):
    link = await books.do(service.invite_user, NewUser(email, "owner"))
    return await books.do(service.use_link, link.token, "", password_hash)


async def sign_in(books, email, password, client):
    [account] = await accounts_opened_by(books.database, email, password, client)
    return (await books.do(start_session, account, client)).secret


async def test_links_sessions_and_lockouts_end_by_the_clock(books):
    unused = await books.do(service.invite_first_owner)
    books.advance(days=7)
    with pytest.raises(NotFoundError, match="expired"):
        await books.do(service.use_link, unused.token, "late@example.com", "hash")
    user = await join(books, "a@example.com", await hash_password(PASSWORD))
    for _ in range(5):
        await books.do(count_attempt, limits_for(user.email, HERE.network))
    with pytest.raises(TooManyAttemptsError):
        await sign_in(books, user.email, PASSWORD, HERE)
    books.advance(minutes=15)
    with pytest.raises(InvalidInputError):
        await sign_in(books, user.email, "wrong", HERE)
    secret = await sign_in(books, user.email, PASSWORD, HERE)
    books.advance(days=13)
    await delete_expired_rows(books.database)
    assert (await books.do(repository.find_session, secret)).user_id == user.id
    books.advance(days=1)
    assert await books.do(repository.find_session, secret) is None


@pytest.mark.parametrize(
    ("email", "address", "most"), [("a@example.com", "192.0.2.{}", 30), ("{}@example.com", "192.0.2.1", 50)]
)
async def test_guesses_are_limited_over_addresses_and_over_accounts(books, email, address, most):
    for index in range(most):
        await books.do(count_attempt, limits_for(email.format(index), address.format(index)))
    with pytest.raises(TooManyAttemptsError):
        await books.do(count_attempt, limits_for(email.format(most), address.format(most)))


async def test_of_two_at_once_only_one_becomes_the_first_owner_or_removes_the_other(books):
    links = [await books.do(service.invite_first_owner) for _ in range(2)]
    joining = (
        books.do(service.use_link, link.token, f"{n}@example.com", "hash") for n, link in enumerate(links)
    )
    [first] = [
        one
        for one in await asyncio.gather(*joining, return_exceptions=True)
        if not isinstance(one, NotFoundError)
    ]
    owners = first, await join(books, "second@example.com")
    outcomes = await asyncio.gather(
        *(books.do(service.remove_user, one.id) for one in owners), return_exceptions=True
    )
    assert (
        sum(isinstance(one, ConflictError) for one in outcomes)
        == len(await books.do(repository.list_users, None))
        == 1
    )


def test_users_of_format_0011_keep_their_passwords_sessions_and_links(run, new_database_url):
    backup, url = Path(__file__).with_name("users.0011.backup"), new_database_url()  # written by 86bef87
    said(run(f"restore {backup} --database-url {url}"))

    async def check(database):
        for email in ("owner@example.com", "ana@example.com"):
            [account] = await accounts_opened_by(database, email, PASSWORD, HERE)
        async with database.write() as tx:
            assert await tx.connection.scalar(text("SELECT count(*) FROM sessions")) == 2
            await service.invite_user(tx, NewUser("owner@example.com", "owner", account.user.tenant_id))
            await service.remove_user(tx, account.user.id)
            linked = await tx.connection.scalars(text("SELECT email FROM users WHERE link_hash IS NOT NULL"))
            assert sorted(linked) == ["cy@example.com", "owner@example.com"]  # Ana had invited Ben

    with_database(url, check)


async def test_only_the_operator_can_leave_a_tenant_without_an_owner(books):
    tenant = (await books.caller()).tenant
    links = [await books.do(service.invite_user, NewUser(f"{n}@x.com", "owner", tenant.id)) for n in "abc"]
    assert links[0].account == "a@x.com, with the role Owner in the portal of Acme"
    owners = [await books.do(service.use_link, link.token, "", "hash") for link in links[:2]]

    async def step_down(user):
        async with books.database.write(user.actor) as tx:
            return await service.set_role(tx, user.id, "billing")

    outcomes = await asyncio.gather(*map(step_down, owners), return_exceptions=True)
    [last] = [user for user, one in zip(owners, outcomes, strict=True) if isinstance(one, ConflictError)]
    async with books.database.write("cli:root@host") as tx:
        await service.remove_user(tx, last.id)
    assert [one.kind for one in tx.warnings] == ["no_owner"]
