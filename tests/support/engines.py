import pickle
from dataclasses import replace
from types import SimpleNamespace

import torch

from engine.cache.files import BlockFiles
from engine.cache.pool import BlockPool
from engine.cache.tiers import Tiers
from engine.core import EngineCore
from engine.messages import ModelInfo, TierTokens
from engine.sampling.plan import Distribution, GenerationDefaults
from engine.scheduler.pace import Pace
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Guess, Sample
from engine.speculation.drafter import Drafter
from harness.checkpoints import END, VOCAB_SIZE

NOW_MS = 1_800_000_000_000


class ScriptedModel:
    """Stands in for a model, and checks that every KV slot which it would read holds what it should.

    A slot holds the salt and all the tokens up to its own, which is what real KV depends on.
    """

    block_bytes = 1 << 22  # so that two make a batch

    def __init__(self, block_size, next_token, works_ahead, seconds_for):
        self.now = 0.0
        self.seconds_for = seconds_for
        self.salts = {}
        self.step_sizes = []
        self.works_ahead = works_ahead
        self.tokens_taken_early = 0
        self._block_size = block_size
        self._next_token = next_token
        self._slots = {}
        self.last_draws = {}

    def start(self, chunks):
        self.step_sizes.append(sum(chunk.stop - chunk.start + len(chunk.sequence.drafts) for chunk in chunks))
        self.now += self.seconds_for(chunks)
        known = [
            (self._with_drafts(chunk), chunk.start, chunk.stop + len(chunk.sequence.drafts))
            for chunk in chunks
        ]
        for sequence, start, stop in known:
            for position in range(start, stop):
                self._slots[self._slot(sequence, position)] = self._content(sequence, position)
        for sequence, _, stop in known:
            for position in range(stop):
                assert self._slots[self._slot(sequence, position)] == self._content(sequence, position)
        self.last_draws = draws = {
            chunk.sequence: self._next_token(self._with_last_draw(chunk))
            for chunk in chunks
            if chunk.yields_token
        }
        return SimpleNamespace(
            samples=lambda: [Sample(token, -1.0) for token in draws.values()],
            samples_after=lambda accepted: [Sample(self._next_token(one.sequence), -1.0) for one in accepted],
            state=lambda chunk: None,
        )

    def _with_drafts(self, chunk):
        sequence = self._with_last_draw(chunk)
        return replace(sequence, tokens=[*sequence.tokens, *(guess.token_id for guess in sequence.drafts)])

    def _with_last_draw(self, chunk):
        if chunk.stop <= len(chunk.sequence.tokens):
            return chunk.sequence
        assert not chunk.sequence.needs_its_tokens
        self.tokens_taken_early += 1
        return replace(chunk.sequence, tokens=[*chunk.sequence.tokens, self.last_draws[chunk.sequence]])

    def read(self, blocks):
        return [pickle.dumps([self._slots[block, at] for at in range(self._block_size)]) for block in blocks]

    def write(self, blocks, contents):
        for block, data in zip(blocks, contents, strict=True):
            self._slots.update(((block, at), content) for at, content in enumerate(pickle.loads(data)))

    def _slot(self, sequence, position):
        return sequence.blocks[position // self._block_size], position % self._block_size

    def _content(self, sequence, position):
        return self.salts[sequence.request_id], sequence.tokens[: position + 1]


class ScriptedDrafter(Drafter):
    """`next_token` gets a sequence that has its drafts among its tokens."""

    description = "scripted"
    usual_confidence = 0.9

    def __init__(self, next_token, most=None):
        self._next_token, self._most = next_token, most

    def guess(self, sequences, spare_rows):
        return [None if len(one.drafts) == self._most else self._guess(one) for one in sequences]

    def _guess(self, sequence):
        tokens = [*sequence.tokens, *(guess.token_id for guess in sequence.drafts)]
        return Guess(self._next_token(replace(sequence, tokens=tokens)), 0.9)


class ScriptedEngine(EngineCore):
    def __init__(
        self,
        tokenizer,
        next_token,
        *,
        blocks=64,
        block_size=4,
        budget=64,
        max_running=8,
        folder=None,
        ram_blocks=0,
        identity=b"scripted",
        works_ahead=False,
        drafter=None,
        free_rows=4,
        targets=(None, None),
        seconds_for=lambda chunks: 0,
    ):
        self.model = ScriptedModel(block_size, next_token, works_ahead, seconds_for)
        self.pool = BlockPool(blocks, block_size)
        self.now_ms = NOW_MS
        files = folder and BlockFiles(folder, identity)
        self.tiers = Tiers(self.model, files, ram_blocks=ram_blocks, clock=lambda: self.now_ms)
        super().__init__(
            info=ModelInfo(blocks * block_size, VOCAB_SIZE, "scripted", block_size, TierTokens(0, 0, 0)),
            identity=identity,
            tokenizer=tokenizer,
            defaults=GenerationDefaults(Distribution(), frozenset([END])),
            scheduler=Scheduler(self.pool, self.tiers, Pace(budget, max_running, free_rows, *targets)),
            runner=self.model,
            drafter=drafter,
            clock=lambda: self.model.now,
        )

    def add(self, request):
        self.model.salts[request.request_id] = request.salt
        super().add(request)

    def run_to_end(self):
        events = []
        while self.request_count:
            events += self.step()
        return events

    def settle(self):
        """Let the background threads finish, and take in what they did."""
        for _ in range(2):
            self.tiers.transfers.flush()
            self.step()


@torch.inference_mode()
def all_logits(llm, tokens, chunk_size=100):
    """The logits after each of `tokens`. It overwrites the cache, so `llm` must not generate afterwards."""
    runner = llm._core._runner
    return runner.model.logits(runner.read_alone(tokens, chunk_size)).cpu()
