import asyncio

import pytest

from gateway.errors import ApiError
from gateway.http.capacity import Capacity


async def test_bodies_in_hand_are_bounded_together_and_their_room_comes_back():
    capacity, finish = Capacity(max_requests=9, max_body_bytes=10), asyncio.Event()

    async def receive():
        return {"type": "http.request", "body": b"123456"}

    async def app(_scope, receive, _send):
        await receive()
        await finish.wait()

    first = asyncio.create_task(capacity.handle({}, receive, None, app))
    await asyncio.sleep(0)
    with pytest.raises(ApiError, match="all the requests"):
        await capacity.handle({}, receive, None, app)
    finish.set()
    await first
    await capacity.handle({}, receive, None, app)
