import asyncio

import pytest

from saltgate.gateway.timeouts import CoarseTimeouts


async def test_only_the_wait_that_is_late_runs_out_and_a_cancellation_stays_one():
    timeouts, never = CoarseTimeouts(), asyncio.Event()
    patient = asyncio.create_task(timeouts.wait_for(never.wait(), 60))
    for _ in range(2):
        with pytest.raises(TimeoutError):
            await timeouts.wait_for(never.wait(), 0)
    assert (await timeouts.wait_for(asyncio.sleep(0.15, "done"), 60), patient.done()) == ("done", False)
    patient.cancel()
    with pytest.raises(asyncio.CancelledError):
        await patient
