"""A tenant's stored responses. Each has its own copy of the conversation, and outlives those before it."""

import asyncio
import zlib
from datetime import timedelta
from typing import Literal, TypeVar

import msgspec
import structlog
from msgspec import Struct

from billing.erasure.late import is_erased
from billing.errors import StoreError
from billing.responses import repository
from billing.responses.schemas import StoredResponse
from engine.text.chat import Json
from gateway.dialects.openai.responses.call import Earlier, ResponsesCall
from gateway.dialects.openai.responses.items import Item, response_id_of
from gateway.errors import ApiError, database_unavailable, invalid
from gateway.http.bodies import MAX_BODY_BYTES
from gateway.services import Services

_SAVING_SECONDS = 10

_log = structlog.get_logger()


class _Input(Struct, frozen=True, tag_field="version", tag=1):
    items: list[Item]


class _Output(Struct, frozen=True, tag_field="version", tag=1):
    items: list[Item]
    response: msgspec.Raw


Stored = TypeVar("Stored", _Input, _Output)


class Storage:
    def __init__(self, services: Services, tenant_id: str, *, is_batch: bool = False) -> None:
        self._database = services.database
        self._catalog = services.catalog
        self._kept_for = timedelta(days=services.config.response_days)
        self._tenant_id = tenant_id
        self._is_batch = is_batch
        self._asked_at = services.database.clock()

    @property
    def is_offered(self) -> bool:
        return bool(self._kept_for)

    async def save(self, response: Json, inputs: list[Item], outputs: list[Item]) -> bool:
        """Whether it was stored. The reply is paid for by now, so it goes out either way."""
        if self._catalog.is_out_of_touch:
            return False
        named = [item.named(response["id"], f"i{number}") for number, item in enumerate(inputs)]
        contents = _Input(named), _Output(outputs, msgspec.Raw(msgspec.json.encode(response)))
        input_, output = await asyncio.to_thread(lambda: [_pack(content) for content in contents])
        try:
            async with asyncio.timeout(_SAVING_SECONDS), self._database.write() as tx:
                stored = StoredResponse(
                    response["id"], self._tenant_id, input_, output, tx.now + self._kept_for
                )
                await repository.add_response(tx, stored)
                if await is_erased(tx, self._tenant_id, self._asked_at, is_batch=self._is_batch):
                    await repository.delete_response(tx, self._tenant_id, stored.id)
                    return False
        except (StoreError, TimeoutError) as error:
            _log.warning("a response was not stored", id=response["id"], cause=str(error))
            return False
        return True

    async def has(self, response_id: str) -> bool:
        return await self._find(response_id, "output", _Output) is not None

    async def response(self, response_id: str) -> bytes:
        return bytes((await self._read(response_id, "output", _Output)).response)

    async def input_items(self, response_id: str) -> list[Item]:
        return (await self._read(response_id, "input", _Input)).items

    async def delete(self, response_id: str) -> None:
        async with self._database.write() as tx:
            if not await repository.delete_response(tx, self._tenant_id, response_id):
                raise _not_found("response", response_id, None)

    async def earlier(self, call: ResponsesCall) -> Earlier:
        items: list[Item] = []
        if (previous := call.previous_response_id) is not None:
            items += (await self._read(previous, "input", _Input, "previous_response_id")).items
            items += (await self._read(previous, "output", _Output, "previous_response_id")).items
        known = {item.id: item for item in items}
        size = 0
        for index, given in enumerate(call.inputs):
            if (item_id := given.referred_id) is None:
                continue
            if item_id not in known:
                known |= {item.id: item for item in await self._items_beside(item_id)}
            if item_id not in known:
                raise _not_found("item", item_id, f"input[{index}].id")
            if (size := size + sum(map(len, known[item_id].texts))) > MAX_BODY_BYTES:
                raise invalid(
                    "input", f"The items that 'input' refers to are over {MAX_BODY_BYTES >> 20} MiB."
                )
        return Earlier(items, known)

    async def _items_beside(self, item_id: str) -> list[Item]:
        found: _Input | _Output | None
        if item_id.rpartition("_")[2].startswith("i"):
            found = await self._find(response_id_of(item_id), "input", _Input)
        else:
            found = await self._find(response_id_of(item_id), "output", _Output)
        return found.items if found else []

    async def _read(
        self,
        response_id: str,
        column: Literal["input", "output"],
        shape: type[Stored],
        param: str | None = None,
    ) -> Stored:
        if (found := await self._find(response_id, column, shape)) is None:
            raise _not_found("response", response_id, param)
        return found

    async def _find(
        self, response_id: str, column: Literal["input", "output"], shape: type[Stored]
    ) -> Stored | None:
        if self._catalog.is_out_of_touch:
            raise database_unavailable()
        async with self._database.read() as tx:
            packed = await repository.find_response(tx, self._tenant_id, response_id, column)
        return None if packed is None else msgspec.json.decode(zlib.decompress(packed), type=shape)


def _pack(content: _Input | _Output) -> bytes:
    return zlib.compress(msgspec.json.encode(content), 1)


def _not_found(noun: str, name: str, param: str | None) -> ApiError:
    message = f"There is no {noun} with the id {name[:200]!r}. It was not stored, or expired, or was deleted."
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(404, code, message, param=param)
