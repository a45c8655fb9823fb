"""Padding and block tables, as plain functions."""

import random

import pytest
import torch

from saltgate.engine.runtime.block_tables import BlockTables, TableTracker
from saltgate.engine.runtime.shapes import StepShape, padded, padded_shapes
from saltgate.engine.runtime.spans import TokenSpan, index_lists


@pytest.mark.parametrize(("most_tokens", "most_sequences"), [(1024, 128), (100, 100), (20, 3), (1, 1)])
def test_every_step_fits_a_recorded_shape_with_little_to_spare(most_tokens, most_sequences):
    shapes, used = padded_shapes(most_tokens, most_sequences), set()
    for tokens in range(1, most_tokens + 1):
        for sequences in range(1, min(tokens, most_sequences) + 1):
            used.add(shape := padded(StepShape(tokens, sequences), most_sequences))
            assert tokens <= shape.tokens <= max(tokens + 15, 1.25 * tokens)
            assert sequences <= shape.sequences <= most_sequences
    assert shapes == sorted(used, reverse=True)
    assert len(shapes) <= 50


def test_padding_belongs_to_no_sequence_and_is_stored_nowhere():
    spans = [TokenSpan([], [7, 2], 3, 5, states={3: 1, 5: 4}), TokenSpan([], [9], 0, 1, states={1: 6})]
    positions, starts, lengths, slots, targets, sources = index_lists(
        spans, StepShape(4, 3), ["full", "state"], 4
    )
    assert (positions, starts, lengths) == ([3, 4, 0, 0], [0, 2, 3, 3], [5, 1, 0])
    assert (slots, targets, sources) == ([31, 8, 36, -1], [-1, 4, 6, -1], [1, -1, -1])


def test_each_block_is_sent_once_as_sequences_come_go_and_change_places():
    chance, running, made, sent = random.Random(0), [], 0, 0
    tracker, tables = TableTracker(2, 4, 300), BlockTables(2, 4, 300, torch.device("cpu"))
    for _ in range(200):
        running = [one for one in running if chance.random() < 0.9]
        running += [([], []) for _ in range(4 - len(running))]
        chance.shuffle(running)
        for both in (one for one in running if not one[0] or chance.random() < 0.3):
            for blocks in both:
                blocks.append(made := made + 1)
        step = list(zip(*running, strict=True)), [len(full) for full, _ in running]
        if changes := tracker.changes(*step):
            tables.apply(changes)
            sent += len(changes.blocks)
        assert tracker.changes(*step) is None
        for table, own in zip(tables.of_step, step[0], strict=True):
            assert [row[: len(one)] for row, one in zip(table.tolist(), own, strict=True)] == list(own)
    assert sent == made
