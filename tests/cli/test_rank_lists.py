import pytest

from tuned_kernels.reporting.ranks import name_ranks


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([1], "rank 1"),
        ([2, 1, 2], "ranks 1, 2"),
        ([6, 0, 1, 2, 3], "ranks 0-3, 6"),
        (range(0, 4096, 2), "ranks 0, 2, 4, 6, 8, 10, 12, 14 and 2040 more"),
    ],
)
def test_a_list_of_ranks_stays_short(ranks, text):
    assert name_ranks(ranks) == text
