import asyncio

import pytest

from billing.clerk import tidy_up
from billing.errors import ConflictError, InvalidInputError, NotFoundError, TooManyAttemptsError
from billing.users import repository, service
from billing.users.passwords import hash_password
from billing.users.schemas import Client, NewUser
from billing.users.sessions import sign_in
from billing.users.throttle import count_attempt
from tests.support.console import PASSWORD

HERE = Client("192.0.2.1", "")


async def join(books, email, password_hash="hash"):
    link = await books.do(service.invite_user, NewUser(email, "owner"))
    return await books.do(service.use_link, link.token, "", password_hash)


async def test_links_sessions_and_lockouts_end_by_the_clock(books):
    unused = await books.do(service.invite_first_owner)
    books.advance(days=7)
    with pytest.raises(NotFoundError, match="expired"):
        await books.do(service.use_link, unused.token, "late@example.com", "hash")
    user = await join(books, "a@example.com", await hash_password(PASSWORD))
    for _ in range(5):
        await books.do(count_attempt, user.email, HERE.address)
    with pytest.raises(TooManyAttemptsError):
        await sign_in(books.database, user.email, PASSWORD, HERE)
    books.advance(minutes=15)
    with pytest.raises(InvalidInputError):
        await sign_in(books.database, user.email, "wrong", HERE)
    secret = await sign_in(books.database, user.email, PASSWORD, HERE)
    books.advance(days=13)
    await tidy_up(books.database)
    assert (await books.do(repository.find_session, secret)).user_id == user.id
    books.advance(days=1)
    assert await books.do(repository.find_session, secret) is None


@pytest.mark.parametrize(
    ("email", "address", "most"), [("a@example.com", "192.0.2.{}", 30), ("{}@example.com", "192.0.2.1", 50)]
)
async def test_guesses_are_limited_over_addresses_and_over_accounts(books, email, address, most):
    for index in range(most):
        await books.do(count_attempt, email.format(index), address.format(index))
    with pytest.raises(TooManyAttemptsError):
        await books.do(count_attempt, email.format(most), address.format(most))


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
