"""A tenant's stored responses. Each has its own copy of the conversation, and outlives those before it."""

import asyncio
import zlib
from datetime import timedelta
from typing import ClassVar, Literal, TypeVar

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from saltgate.billing.content import responses
from saltgate.billing.content.erased import is_erased
from saltgate.billing.content.responses import StoredResponse
from saltgate.billing.core.errors import StoreError
from saltgate.engine.text.chat import Json
from saltgate.gateway.dialects.openai.responses.call import Earlier, ResponsesCall
from saltgate.gateway.dialects.openai.responses.items import Item, response_id_of, with_the_last_images
from saltgate.gateway.errors import ApiError, database_unavailable, invalid
from saltgate.gateway.fairness import requester
from saltgate.gateway.http.bodies import MAX_BODY_BYTES
from saltgate.gateway.services import Services

_SAVING_SECONDS = 10

_log = structlog.get_logger()


class _Input(Struct, frozen=True, tag_field="version", tag=1):
    column: ClassVar[Literal["input"]] = "input"
    items: list[Item]


class _Output(Struct, frozen=True, tag_field="version", tag=1):
    column: ClassVar[Literal["output"]] = "output"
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
        """Stores a response, and returns whether that worked. It is paid for, so it goes out either way."""
        if self._catalog.is_out_of_touch:
            return False
        named = [item.named(response["id"], f"i{number}") for number, item in enumerate(inputs)]
        answered = _Output(outputs, msgspec.Raw(msgspec.json.encode(response)))
        try:
            input_, output = await requester.current().in_thread(
                lambda: (_pack(_Input(with_the_last_images(named))), _pack(answered))
            )
            async with (
                asyncio.timeout(_SAVING_SECONDS),
                requester.current().turn("lookup"),
                self._database.write() as tx,
            ):
                until = tx.now + self._kept_for
                stored = StoredResponse(response["id"], self._tenant_id, input_, output, until)
                await responses.add_response(tx, stored)
                if await is_erased(tx, self._tenant_id, self._asked_at, is_batch=self._is_batch):
                    await responses.delete_response(tx, self._tenant_id, stored.id)
                    return False
        except (ApiError, StoreError, TimeoutError) as error:
            _log.warning("a response was not stored", id=response["id"], cause=str(error))
            return False
        return True

    async def has(self, response_id: str) -> bool:
        return await self._find(response_id, _Output) is not None

    async def response(self, response_id: str) -> bytes:
        return bytes((await self._read(response_id, _Output)).response)

    async def input_items(self, response_id: str) -> list[Item]:
        return (await self._read(response_id, _Input)).items

    async def delete(self, response_id: str) -> None:
        async with self._database.write() as tx:
            if not await responses.delete_response(tx, self._tenant_id, response_id):
                raise _not_found("response", response_id, None)

    async def earlier(self, call: ResponsesCall) -> Earlier:
        items: list[Item] = []
        if (previous := call.previous_response_id) is not None:
            items += (await self._read(previous, _Input, "previous_response_id")).items
            items += (await self._read(previous, _Output, "previous_response_id")).items
            if len(msgspec.json.encode([replace(item, images={}) for item in items])) > MAX_BODY_BYTES:
                message = (
                    f"The conversation that it continues is over {MAX_BODY_BYTES >> 20} MiB; begin a new one."
                )
                raise invalid("previous_response_id", message)
        known = {item.id: item for item in items}
        size = 0
        for index, given in enumerate(call.inputs):
            if (item_id := given.referred_id) is None:
                continue
            if item_id not in known:
                known |= {item.id: item for item in await self._items_beside(item_id)}
            if item_id not in known:
                raise _not_found("item", item_id, f"input[{index}].id")
            if (size := size + len(msgspec.json.encode(known[item_id]))) > MAX_BODY_BYTES:
                message = f"The items that 'input' refers to are over {MAX_BODY_BYTES >> 20} MiB."
                raise invalid("input", message)
        return Earlier(items, known)

    async def _items_beside(self, item_id: str) -> list[Item]:
        found: _Input | _Output | None
        if item_id.rpartition("_")[2].startswith("i"):
            found = await self._find(response_id_of(item_id), _Input)
        else:
            found = await self._find(response_id_of(item_id), _Output)
        return found.items if found else []

    async def _read(self, response_id: str, shape: type[Stored], param: str | None = None) -> Stored:
        if (found := await self._find(response_id, shape)) is None:
            raise _not_found("response", response_id, param)
        return found

    async def _find(self, response_id: str, shape: type[Stored]) -> Stored | None:
        if self._catalog.is_out_of_touch:
            raise database_unavailable()
        async with (asker := requester.current()).turn("lookup"):
            async with self._database.read() as tx:
                packed = await responses.find_response(tx, self._tenant_id, response_id, shape.column)
            if packed is None:
                return None
            asker.input_bytes += len(text := await asyncio.to_thread(zlib.decompress, packed))
            asker.hold_copies(len(text))
            return msgspec.json.decode(text, type=shape)


def _pack(content: _Input | _Output) -> bytes:
    return zlib.compress(msgspec.json.encode(content), 1)


def _not_found(noun: str, name: str, param: str | None) -> ApiError:
    message = (
        f"There is no {noun} with the id {name[:200]!r}. It was not stored, or expired, or was deleted. "
        "An account's oldest responses are deleted early once its stored responses pass their limit in size."
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(404, code, message, param=param)
