"""Takes one batch from whatever status it has to its end. It may be cut off anywhere, and begun again."""

import asyncio
import time

from msgspec.structs import replace

from saltgate.billing.content.batches import files, lines, service
from saltgate.billing.content.batches.schemas import (
    BatchLine,
    BatchProblem,
    LineResult,
    StoredBatch,
)
from saltgate.billing.core.errors import NotFoundError
from saltgate.billing.core.store.transaction import Transaction
from saltgate.billing.metering.receipts import drop_replies
from saltgate.gateway.batches import wire
from saltgate.gateway.batches.attempts import Attempts, key_of_line
from saltgate.gateway.batches.validation import InputFile
from saltgate.gateway.fairness import requester
from saltgate.gateway.fairness.requester import Requester
from saltgate.gateway.inference.idempotency import hash_of_key
from saltgate.gateway.services import Services

LINES_AT_ONCE = 32

_PAGE_SIZE = 200


class BatchJob:
    def __init__(self, services: Services, batch: StoredBatch) -> None:
        self.batch = batch
        self.attempts = Attempts(services, batch)
        self._database = services.database
        self._queues = services.queues
        self._is_wanted = True
        self.began = time.monotonic()

    def release(self) -> None:
        """Stops the batch at once, for another worker to go on with."""
        self._is_wanted = False
        self.attempts.stop(all_lines=True)

    def pause(self) -> None:
        """Pauses the batch until other tenants' batches have had their turn."""
        self._is_wanted = False
        self.attempts.wind_down()

    def follow(self, latest: StoredBatch) -> None:
        if latest.status == "cancelling" or latest.expires_at <= self._database.clock():
            self.attempts.stop(all_lines=False)

    async def run(self) -> None:
        self.follow(self.batch)
        if self.batch.status == "validating":
            await self._requester().run(self._validate())
            return  # to wait for its turn
        if self.batch.status == "in_progress":
            await self._run_lines()
        if self._is_wanted and self.batch.status not in service.ENDED:
            await self._requester().run(self._finalize())

    def _requester(self) -> Requester:
        """The batch's share of the worker, apart from the tenant's so that no request waits behind it."""
        owner = f"{self.batch.tenant_id}/batches"
        return Requester(self._queues, owner, self._queues.for_reports, is_patient=True)

    async def _validate(self) -> None:
        batch_id, given = self.batch.id, InputFile(self.batch.endpoint)

        async def take(part: bytes, *, is_last: bool) -> None:
            async with requester.current().turn("report"):
                new = await asyncio.to_thread(given.read, part, is_last=is_last)
                async with self._database.write() as tx:
                    await lines.add_lines(tx, batch_id, new)

        try:
            async for part in files.content_of(self._database, self.batch.input_file_id):
                await take(part, is_last=False)
                if given.is_hopeless:
                    break
            else:
                await take(b"", is_last=True)
        except NotFoundError:
            problem = BatchProblem("file_not_found", "The input file was deleted.", "input_file_id")
            given.problems.append(problem)
        if given.problems:
            await self._drop_lines()
        async with self._database.write() as tx:
            if given.problems:
                self.batch = await service.change_status(
                    tx, batch_id, ("validating",), "failed", problems=given.problems
                )
            else:
                totals = replace(self.batch.totals, lines=given.line_count)
                self.batch = await service.change_status(
                    tx, batch_id, ("validating",), "in_progress", totals=totals
                )

    async def _run_lines(self) -> None:
        room, last = asyncio.Semaphore(LINES_AT_ONCE), 0

        async def run(line: BatchLine) -> None:
            requester.current().input_bytes = len(line.body)
            if result := await self.attempts.run(line):
                async with requester.current().turn("lookup"), self._database.write() as tx:
                    await self._store(tx, [result])
            room.release()

        async with asyncio.TaskGroup() as running:
            while not self.attempts.is_stopped:
                async with self._database.write() as tx:
                    if not (begun := await lines.begin_lines(tx, self.batch.id, last, LINES_AT_ONCE // 4)):
                        break
                for line in begun:
                    await room.acquire()
                    running.create_task(self._requester().run(run(line)))
                last = begun[-1].number

    async def _finalize(self) -> None:
        async with self._database.write() as tx:
            batch = await service.change_status(tx, self.batch.id, ("in_progress",), "finalizing")
        if not batch.totals.lines:  # it was cancelled before it was read to the end
            await self._drop_lines()
        while True:
            async with self._database.read() as tx:
                if not (left := await lines.open_lines(tx, batch.id, 0, _PAGE_SIZE)):
                    sizes = await lines.result_sizes(tx, batch.id)
                    break
            recalled = [
                await self.attempts.recall(line) if line.number <= batch.reached else None for line in left
            ]
            results = [
                result or wire.not_run(batch, line) for result, line in zip(recalled, left, strict=True)
            ]
            async with requester.current().turn("report"), self._database.write() as tx:
                await self._store(tx, results)
        async with self._database.write() as tx:
            self.batch = await service.end_batch(tx, batch.id, sizes)

    async def _store(self, tx: Transaction, results: list[LineResult]) -> None:
        """Stores results, after which their receipts need no copy of the replies."""
        await lines.add_results(tx, self.batch.id, results)
        key_hashes = [hash_of_key(key_of_line(self.batch.id, one.number)) for one in results]
        await drop_replies(tx, self.batch.tenant_id, key_hashes)

    async def _drop_lines(self) -> None:
        has_more = True
        while has_more:
            async with self._database.write() as tx:
                has_more = await lines.delete_some_lines(tx, self.batch.id, _PAGE_SIZE)
