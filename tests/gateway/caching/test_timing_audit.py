"""The audit's traffic in short. Times are for the benchmark; here only tokens count."""

import pytest

from benchmarks.first_tokens import Answer, ask
from benchmarks.servers import Endpoint
from benchmarks.timing_audit import Audit, audit
from tests.support.server import MODEL
from tests.support.sweeps import only_on


@only_on("postgresql")
def test_a_prober_reuses_its_own_tenants_prefix_and_nothing_of_anothers(server, tenant):
    victim, colleague, stranger = (
        Endpoint(server.url, one.secret) for one in (tenant, tenant.with_new_key(), server.new_tenant())
    )
    within = audit(victim, colleague, MODEL, 8, seed=0, ask=ask)
    across = audit(victim, stranger, MODEL, 8, seed=1, ask=ask)
    assert all(one.reused >= one.read > 1200 and not one.written for one in within.hits)
    # A first word that happens to repeat can fill a block.
    assert all(
        one.reused == one.read <= 32 and one.written > 1200
        for one in (*within.misses, *across.hits, *across.misses)
    )


@pytest.mark.parametrize(
    ("hits", "misses", "auc", "distance", "p_value"),
    [
        ([1, 2, 3], [4, 5, 6], 1, 1, 2 / 20),
        ([1, 2, 4], [3, 5, 6], 8 / 9, 2 / 3, 12 / 20),
        ([1, 3, 5], [2, 4, 6], 6 / 9, 1 / 3, 1),
        ([1, 2], [1, 2], 0.5, 0, 1),
    ],
)
def test_the_statistics_agree_with_counting_the_orderings(hits, misses, auc, distance, p_value):
    result = Audit(*([Answer(seconds, 0, 0, 0, None) for seconds in own] for own in (hits, misses)))
    assert (result.auc, *result.kolmogorov_smirnov) == pytest.approx((auc, distance, p_value))
