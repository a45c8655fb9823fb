import numpy as np

from saltgate.engine.offloading.policy import REVIEW_STEPS, ExpertPolicy

COUNT, RESIDENT = 256, 64


def new_policy():
    return ExpertPolicy(np.arange(COUNT) < RESIDENT)


def swaps_over(policy, chances, reviews):
    random = np.random.default_rng(0)
    return sum(len(policy.review(random.binomial(REVIEW_STEPS, chances))) for _ in range(reviews))


def favouring(first):
    return np.roll(np.where(np.arange(COUNT) < RESIDENT, 0.7, 0.1), first)


def test_the_most_read_become_resident_and_then_nothing_moves_until_the_routing_does():
    policy = new_policy()
    for first in (100, 180):
        assert swaps_over(policy, favouring(first), 80) == RESIDENT
        assert policy.is_resident.nonzero()[0].tolist() == list(range(first, first + RESIDENT))


def test_chance_alone_moves_few():
    misses = 1000 * REVIEW_STEPS * (COUNT - RESIDENT) / 4
    assert swaps_over(new_policy(), np.full(COUNT, 0.25), 1000) < misses / 2000


def test_swaps_are_few_beside_the_reads_that_they_save():
    reads = np.where(np.arange(COUNT) < 2 * RESIDENT, REVIEW_STEPS, 0)
    reads[:RESIDENT] = 0
    assert len(new_policy().review(reads)) == reads.sum() // 32
