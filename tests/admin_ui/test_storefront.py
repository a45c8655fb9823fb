import asyncio

from saltgate.admin_ui.storefront import _Recent


async def test_a_flood_is_answered_from_one_reading():
    readings = []

    async def read():
        readings.append(await asyncio.sleep(0))
        return len(readings)

    recent = _Recent(read)
    assert set(await asyncio.gather(*(recent.get(60) for _ in range(200)))) == {1}
    assert await recent.get(0) == 2
