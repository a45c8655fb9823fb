from datetime import timedelta

import pytest

from saltgate.billing.content.batches import files, service
from saltgate.billing.core.errors import ConflictError


async def test_open_batches_and_unswept_files_count_toward_a_tenants_storage(books, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES_IN_ALL", 350)
    caller, other = await books.caller(), await books.caller()

    async def upload(owner):
        async def parts():
            yield b"a" * 100

        return await files.store_upload(books.database, owner.tenant.id, "a", parts(), timedelta(days=1))

    async def create_batch(file):
        return await books.do(service.create_batch, caller, file.id, "/v1/completions", {}, 3600)

    kept, deleted = await upload(caller), await upload(caller)
    await create_batch(kept)
    await books.do(files.delete_file, caller.tenant.id, deleted.id)
    with pytest.raises(ConflictError, match="open batches and results"):
        await create_batch(kept)
    with pytest.raises(ConflictError, match="open batches and results"):
        await books.do(files.check_room, caller.tenant.id, 100)
    await upload(other)
    await books.do(files.delete_some_files)
    assert (await create_batch(kept)).status == "validating"


async def test_a_batch_still_counts_when_its_input_file_is_gone(books):
    async def parts():
        yield b"a" * 100

    caller = await books.caller()
    file = await files.store_upload(books.database, caller.tenant.id, "a", parts(), timedelta(days=1))
    batch = await books.do(service.create_batch, caller, file.id, "/v1/completions", {}, 3600)
    await books.do(service.change_status, batch.id, ("validating",), "in_progress")
    await books.do(files.delete_file, caller.tenant.id, file.id)
    while await books.do(files.delete_some_files):
        pass
    assert await books.do(files.room_in_all, caller.tenant.id) == files.MOST_BYTES_IN_ALL - 100
