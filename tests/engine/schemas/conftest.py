import pytest_asyncio

from saltgate.gateway.inference.grammars import GrammarTrials


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def trials():
    yield (trials := GrammarTrials())
    await trials.close()
