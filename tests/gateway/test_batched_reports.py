"""Histograms and log lines that are written in batches are those that would be written one at a time."""

import select

import pytest
from prometheus_client import CollectorRegistry, Histogram

from saltgate.gateway.telemetry import logs
from saltgate.gateway.telemetry.histogram import BatchHistogram


def samples_of(histogram):
    [metric] = histogram.collect()
    return [sample for sample in metric.samples if not sample.name.endswith("_created")]


def test_a_batch_of_values_counts_as_each_of_them_would():
    together, singly = (
        kind("seconds", "", ["model"], registry=CollectorRegistry(), buckets=(0.25, 1, 2, 4))
        for kind in (BatchHistogram, Histogram)
    )
    for batch in ([], [4.5, 1, 0, 0.25, 1, 3], [0.5], [4, 4, 100]):
        together.labels("m").observe_all(batch)
        series = singly.labels("m")
        for amount in batch:
            series.observe(amount)
        assert samples_of(together) == samples_of(singly)


def test_lines_are_written_whole_and_in_order_even_if_their_batch_fails(monkeypatch):
    monkeypatch.setattr(logs, "_write", (writes := []).append)
    stderr, lines = logs._Stderr(), [b"%d" % number * 300 for number in range(30)]
    lines.insert(15, too_long := b"x" * select.PIPE_BUF)

    def report():
        with logs.written_together():
            for line in lines:
                stderr.info(line)
            assert writes == []
            raise KeyError

    with pytest.raises(KeyError):
        report()
    stderr.info("later")
    assert b"".join(writes).splitlines() == [*lines, b"later"]
    assert all(write.endswith(b"\n") for write in writes)
    assert [write for write in writes if len(write) > select.PIPE_BUF] == [too_long + b"\n"]
    assert len(writes) < 10
