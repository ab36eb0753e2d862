"""The figures by which the benchmarks judge words and their confidences."""

import itertools
import random

import pytest

from benchmarks.accuracy import accuracy, are_right, auc


def test_substituted_and_inserted_words_are_wrong():
    assert are_right([*"abcdefg"], [*"axcdyefg"]) == [1, 0, 1, 1, 0, 1, 1, 1]
    assert are_right([*"abc"], [*"ac"]) == [1, 1]


def test_the_auc_is_the_share_of_pairs_that_are_in_order():
    chance = random.Random(0)
    right, wrong = chance.choices(range(3, 9), k=30), chance.choices(range(6), k=20)
    wins = sum((a > b) + (a == b) / 2 for a, b in itertools.product(right, wrong))
    assert auc([True] * 30 + [False] * 20, right + wrong) == pytest.approx(wins / 600)


def test_clips_are_judged_together():
    found = accuracy([(["a", "b"], [("a", 1), ("x", 0.2)]), (["c", "d"], [("c", 0.9)])])
    assert found == pytest.approx((0.5, 1, 0.1))
