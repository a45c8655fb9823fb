import asyncio

import pytest

from saltgate.billing.accounts import keys, own_keys
from saltgate.billing.accounts.playground_keys import playground_key
from saltgate.billing.accounts.schemas import NewKey
from saltgate.billing.core.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    TooManyAttemptsError,
)


async def test_a_management_key_gains_no_access_that_it_lacks(books):
    tenant_id = (await books.caller()).tenant.id
    plain, reader, manager = [
        await books.do(keys.issue_key, tenant_id, NewKey(**fields))
        for fields in ({}, {"transcript_access": True}, {"management": True})
    ]
    playground = await books.do(playground_key, tenant_id, "Playground")
    for job, key_ids, body in (
        (own_keys.issue_managed_key, (), {"management": True}),
        (own_keys.issue_managed_key, (), {"transcript_access": True}),
        (own_keys.update_managed_key, (plain.id,), {"transcript_access": True}),
        (own_keys.update_managed_key, (reader.id,), {"expires_at": "2999-01-01T00:00:00Z"}),
        (own_keys.update_managed_key, (manager.id,), {"expires_at": None}),
        (own_keys.update_managed_key, (playground.id,), {}),
        (own_keys.rotate_managed_key, (reader.id,), {}),
        (own_keys.rotate_managed_key, (manager.id,), {}),
    ):
        with pytest.raises(ForbiddenError, match="An owner can"):
            await books.send(job, tenant_id, *key_ids, **body)
    with pytest.raises(ForbiddenError):
        await books.do(own_keys.revoke_managed_key, tenant_id, manager.id)
    assert (await books.do(own_keys.revoke_managed_key, tenant_id, reader.id)).revoked_at
    for body in ({"transcript_access": True}, {"limits": {"daily_budget": "1"}}):
        with pytest.raises(InvalidInputError, match="not for a management key"):
            await books.send(keys.update_key, manager.id, **body)


async def test_a_tenant_makes_only_so_many_keys_even_at_once(books, monkeypatch):
    monkeypatch.setattr(own_keys, "MOST_KEYS", 3)
    monkeypatch.setattr(own_keys, "MOST_SECRETS_A_DAY", 4)
    tenant_id = (await books.caller()).tenant.id
    tries = (books.send(own_keys.issue_managed_key, tenant_id) for _ in range(4))
    results = await asyncio.gather(*tries, return_exceptions=True)
    first, second = [one for one in results if not isinstance(one, ConflictError)]
    await books.send(own_keys.rotate_managed_key, tenant_id, first.id)
    await books.do(own_keys.revoke_managed_key, tenant_id, second.id)
    with pytest.raises(TooManyAttemptsError):
        await books.send(own_keys.issue_managed_key, tenant_id)
    books.advance(days=1, seconds=1)
    await books.send(own_keys.issue_managed_key, tenant_id)
