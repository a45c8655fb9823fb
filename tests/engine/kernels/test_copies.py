import numpy as np
import pytest

from saltgate.engine.kernels.cpu import copies


def test_few_copies_are_pending_at_a_time_and_none_at_the_end():
    copied = np.zeros((50, 1000), np.int32)
    with copies.background_copies(threads=2) as copy:
        for index, row in enumerate(copied):
            copy(row, np.ones_like(row))
            assert copied[: max(0, index - 3)].all()
    assert copied.all()


def test_a_copy_that_fails_is_not_lost():
    with pytest.raises(ValueError, match="broadcast"), copies.background_copies(threads=2) as copy:
        copy(np.zeros(2), np.zeros(3))
