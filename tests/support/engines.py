import pickle
from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import torch

from harness.checkpoints import END, VOCAB_SIZE
from saltgate.engine.cache.caches import Caches
from saltgate.engine.cache.files import BlockFiles
from saltgate.engine.cache.kinds.blocks import least_window_tokens
from saltgate.engine.cache.tiers import Tiers
from saltgate.engine.core.loop import EngineCore
from saltgate.engine.kernels.reference.kernels import Kernels
from saltgate.engine.messages import ModelInfo, SchedulingParams, TierTokens
from saltgate.engine.sampling.sampler import Sampler
from saltgate.engine.scheduler.sampling_plan import Distribution, GenerationDefaults
from saltgate.engine.scheduler.scheduler import Scheduler
from saltgate.engine.scheduler.sequence import DraftToken, Sample, Sequence
from saltgate.engine.scheduler.step_limits import StepLimits
from saltgate.engine.speculation.drafter import Drafter
from saltgate.engine.speculation.speculator import Speculator

NOW_MS = 1_800_000_000_000


KINDS = {"dense": {}, "window": {"window": 6}, "recurrent": {"states": 12}}
"""Settings for a `ScriptedEngine` with each kind of cache."""


def sequence_of(tokens, prompt_length, plan, max_length, choice=0):
    """A sequence for sampling and detokenizing, which no scheduler or cache knows."""
    return Sequence(
        request_id="r",
        choice=choice,
        tokens=tokens,
        prompt_length=prompt_length,
        plan=plan,
        salt=b"",
        hashes=None,
        scheduling=SchedulingParams(),
        max_length=max_length,
    )


class ScriptedPages:
    block_bytes = 1 << 22  # so that two make a batch

    def __init__(self):
        self.contents = defaultdict(dict)

    def read(self, blocks):
        return [pickle.dumps(self.contents[block]) for block in blocks]

    def write(self, blocks, contents):
        self.contents.update(zip(blocks, map(pickle.loads, contents), strict=True))

    def converted(self, page):
        return page


class ScriptedModel:
    """Stands in for a model, and checks that every KV slot and state which it reads holds what it should.

    Each holds the salt and all the tokens up to its own, which is what real ones depend on. With
    `earlier_stages`, a step reads and writes only when it is drawn, as it does on a pipeline's last stage.
    """

    earlier_stages = None

    def __init__(self, block_size, next_token, works_ahead, seconds_for, kinds, window):
        self.now = 0.0
        self.seconds_for = seconds_for
        self.salts = {}
        self.step_sizes = []
        self.works_ahead = works_ahead
        self.tokens_taken_early = 0
        self._block_size = block_size
        self._next_token = next_token
        self._window = window
        self.pages = {kind: ScriptedPages() for kind in kinds}
        self.last_draws = {}

    def start(self, chunks):
        self.step_sizes.append(sum(chunk.stop - chunk.start + len(chunk.sequence.drafts) for chunk in chunks))
        self.now += self.seconds_for(chunks)
        known = [
            (self._with_drafts(chunk), chunk.start, chunk.stop + len(chunk.sequence.drafts))
            for chunk in chunks
        ]
        later, drawn = [], {}
        if self.earlier_stages:
            later = [(_with_its_pages_now(sequence), start, stop) for sequence, start, stop in known]
        else:
            self._compute(known)

        def draw(chunks):
            self._compute(later)
            drawn.update(self._draw(chunks))

        return SimpleNamespace(draw=draw, samples=lambda: drawn, state=lambda chunk: None)

    def _compute(self, known):
        for kind, pages in self.pages.items() if known else ():
            (self._recur if kind == "state" else partial(self._attend, kind))(pages.contents, known)

    def _draw(self, chunks):
        assert all(chunk.stop == len(chunk.sequence.tokens) for chunk in chunks)
        drawn = self.samples_for([chunk.sequence for chunk in chunks])
        self.last_draws = {sequence: samples[0].token_id for sequence, samples in drawn.items()}
        return drawn

    def samples_for(self, sequences):
        def after(sequence, count):
            tokens = sequence.tokens + sequence.draft_ids[:count]
            return Sample(self._next_token(replace(sequence, tokens=tokens) if count else sequence), -1.0)

        return {one: [after(one, count) for count in range(1 + len(one.drafts))] for one in sequences}

    def _attend(self, kind, contents, known):
        def page(sequence, position):
            table = sequence.blocks if kind == "full" else sequence.window_blocks
            return contents[table[position // self._block_size]]

        for sequence, start, stop in known:
            for at in range(start, stop):
                page(sequence, at)[at % self._block_size] = self._content(sequence, at + 1)
        for sequence, start, stop in known:
            for at in range(0 if kind == "full" else max(0, start + 1 - self._window), stop):
                assert page(sequence, at)[at % self._block_size] == self._content(sequence, at + 1)

    def _recur(self, contents, known):
        written = {}
        for sequence, start, stop in known:
            pages = sequence.state.pages
            assert not start or contents[pages[start]] == self._content(sequence, start)
            others = {one.state.pages[at] for one, at, _ in known if at and one is not sequence}
            for offset in pages.keys() & range(start + 1, stop + 1):
                assert pages[offset] not in {*written, *others}
                written[pages[offset]] = self._content(sequence, offset)
        contents.update(written)

    def _with_drafts(self, chunk):
        sequence = self._with_last_draw(chunk)
        return replace(sequence, tokens=[*sequence.tokens, *(draft.token_id for draft in sequence.drafts)])

    def _with_last_draw(self, chunk):
        if chunk.stop <= len(chunk.sequence.tokens):
            return chunk.sequence
        self.tokens_taken_early += 1
        return replace(chunk.sequence, tokens=[*chunk.sequence.tokens, self.last_draws[chunk.sequence]])

    def _content(self, sequence, length):
        return self.salts[sequence.request_id], sequence.tokens[:length]


def _with_its_pages_now(sequence):
    tables = {"blocks": list(sequence.blocks), "window_blocks": list(sequence.window_blocks)}
    return replace(sequence, state=deepcopy(sequence.state), **tables)


class ScriptedDrafter(Drafter):
    """`next_token` gets a sequence that has its drafts among its tokens."""

    description = "scripted"
    usual_confidence = 0.9

    def __init__(self, next_token, most=None):
        self._next_token, self._most = next_token, most

    def propose(self, sequences, spare_rows):
        return [None if len(one.drafts) == self._most else self._propose(one) for one in sequences]

    def _propose(self, sequence):
        tokens = [*sequence.tokens, *(draft.token_id for draft in sequence.drafts)]
        return DraftToken(self._next_token(replace(sequence, tokens=tokens)), 0.9)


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
        room=10**9,
        identity=b"scripted",
        works_ahead=False,
        drafter=None,
        free_rows=4,
        unshared_weights=0,
        targets=(None, None),
        seconds_for=lambda chunks: 0,
        window=0,
        states=0,
        stages=1,
    ):
        counts = {"full": blocks} | ({"state": states} if states else {})
        if window:
            counts["window"] = min(blocks, least_window_tokens(window, budget, block_size) // block_size)
        self.model = ScriptedModel(block_size, next_token, works_ahead, seconds_for, counts, window)
        if stages > 1:
            self.model.earlier_stages = SimpleNamespace(slowest_seconds=0, waited_seconds=0)
        self.now_ms = NOW_MS
        tiers = Tiers(
            list(self.model.pages.values()),
            folder and BlockFiles(folder, identity),
            block_bytes=ScriptedPages.block_bytes,
            ram_blocks=ram_blocks,
            clock=lambda: self.now_ms,
        )
        self.caches = Caches(counts, tiers, block_size=block_size, token_budget=budget, window=window)
        self.pool = self.caches.pools[0]
        super().__init__(
            info=ModelInfo(blocks * block_size, VOCAB_SIZE, "scripted", block_size, TierTokens(0, 0, room)),
            identity=identity,
            tokenizer=tokenizer,
            defaults=GenerationDefaults(Distribution(), frozenset([END])),
            scheduler=Scheduler(
                self.caches, StepLimits(budget, max_running, free_rows, *targets, stages=stages)
            ),
            runner=self.model,
            speculator=drafter and Speculator(drafter, free_rows, unshared_weights),
            clock=lambda: self.model.now,
        )

    def add(self, request, fetch_remote=None):
        self.model.salts[request.request_id] = request.salt
        super().add(request, fetch_remote)

    @property
    def holds_nothing(self):
        return all(pool.free_blocks == pool.block_count for pool in self.caches.pools)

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


def sampled(logits, sequences, sampler=None):
    """The real sampler's samples, from a row of `logits` for each sequence and each of its drafts."""
    sampler = sampler or Sampler(Kernels(), len(sequences), logits.shape[1], logits.device)
    firsts = accumulate((1 + len(one.drafts) for one in sequences), initial=0)
    return sampler.draw(logits, dict(zip(sequences, firsts, strict=False))).wait()


def note_logits(monkeypatch):
    """Returns a list that gets each row that is drawn from, as its sequence, tokens before and logits."""
    noted, results = [], Sampler._results

    def noting(sampler, logits, rows):
        pairs = zip(rows, logits.clone().cpu(), strict=True)
        noted.extend((row.sequence, row.sequence.tokens + row.drafts, own) for row, own in pairs)
        return results(sampler, logits, rows)

    monkeypatch.setattr(Sampler, "_results", noting)
    return noted


@torch.inference_mode()
def all_logits(llm, tokens, chunk_size=100):
    """The logits after each of `tokens`. It overwrites the cache, so `llm` must not generate afterwards."""
    runner = llm._core._runner
    return runner.model.logits(runner.read_alone(tokens, chunk_size)).cpu()
