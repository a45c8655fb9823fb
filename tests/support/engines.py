import torch

from engine.cache.hashing import HashChain
from engine.cache.pool import BlockPool
from engine.core import EngineCore
from engine.messages import ModelInfo
from engine.sampling.plan import Distribution, GenerationDefaults
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Chunk, Sample, Sequence
from harness.checkpoints import END, VOCAB_SIZE


class ScriptedModel:
    """Stands in for a model, and checks that every KV slot which it would read holds what it should.

    A slot holds the salt and all the tokens up to its own, which is what real KV depends on.
    """

    def __init__(self, block_size, next_token):
        self.salts = {}
        self.step_sizes = []
        self._block_size = block_size
        self._next_token = next_token
        self._slots = {}

    def run(self, chunks):
        self.step_sizes.append(sum(chunk.stop - chunk.start for chunk in chunks))
        for sequence, start, stop in chunks:
            for position in range(start, stop):
                self._slots[self._slot(sequence, position)] = self._content(sequence, position)
        for sequence, _, stop in chunks:
            for position in range(stop):
                assert self._slots[self._slot(sequence, position)] == self._content(sequence, position)
        return [Sample(self._next_token(chunk.sequence), -1.0) for chunk in chunks if chunk.yields_token]

    def _slot(self, sequence, position):
        return sequence.blocks[position // self._block_size], position % self._block_size

    def _content(self, sequence, position):
        return self.salts[sequence.request_id], sequence.tokens[: position + 1]


class ScriptedEngine(EngineCore):
    def __init__(self, tokenizer, next_token, *, blocks=64, block_size=4, budget=64, max_running=8):
        self.model = ScriptedModel(block_size, next_token)
        self.pool = BlockPool(blocks, block_size)
        super().__init__(
            info=ModelInfo(blocks * block_size, VOCAB_SIZE, "scripted"),
            identity=b"scripted",
            tokenizer=tokenizer,
            defaults=GenerationDefaults(Distribution(), frozenset([END])),
            scheduler=Scheduler(self.pool, token_budget=budget, max_running=max_running),
            runner=self.model,
        )

    def add(self, request):
        self.model.salts[request.request_id] = request.salt
        super().add(request)

    def run_to_end(self):
        events = []
        while self.request_count:
            events += self.step()
        return events


@torch.inference_mode()
def all_logits(llm, tokens, chunk_size=100):
    """The logits after each of `tokens`. It overwrites the cache, so `llm` must not generate afterwards."""
    runner, pool = llm._core._runner, llm._core.scheduler.pool
    blocks = list(reversed(range(pool.blocks_for(len(tokens)))))
    sequence = Sequence("", 0, tokens, len(tokens), None, HashChain(b"", b"", pool.block_size), blocks=blocks)
    starts = range(0, len(tokens), chunk_size)
    chunks = [Chunk(sequence, start, min(start + chunk_size, len(tokens))) for start in starts]
    return torch.cat([runner.model.logits(runner.forward([chunk])) for chunk in chunks]).cpu()
