"""Which of a level's queues a delayed message is marked for."""

from collections import Counter

import pytest

from twopool.headers import Mark
from twopool.policy import ladder
from twopool.policy.volume import BULK_RATE, LONGEST_BULK_MS, Volume

REGULAR, BULK, LAST, OTHER_LAST = Mark
NOW = 1_000_000


@pytest.mark.parametrize(
    ("delay_ms", "last", "marks"),
    [
        (1000, REGULAR, {3: REGULAR}),
        (30_000, REGULAR, {7: REGULAR, 6: REGULAR, 5: REGULAR, 4: REGULAR}),
        (1000, LAST, {3: LAST}),
        (5000, LAST, {5: BULK, 3: LAST}),
        (5000, OTHER_LAST, {5: BULK, 3: OTHER_LAST}),
        (32_000, REGULAR, {8: REGULAR}),
        (37_000, REGULAR, {8: REGULAR, 5: BULK, 3: LAST}),
        (96_000, LAST, {9: REGULAR, 8: REGULAR}),
    ],
)
def test_floods_and_long_delays_keep_out_of_the_low_regular_queues(delay_ms, last, marks):
    assert ladder.marks(delay_ms, last) == marks


@pytest.mark.parametrize("last", [REGULAR, LAST, OTHER_LAST])
def test_every_mark_has_its_queue(last):
    for ticks in range(1, 1024):
        marks = ladder.marks(ticks * ladder.TICK_MS, last)
        assert all(mark in ladder.queues(level) for level, mark in marks.items())


def test_a_steady_stream_at_the_rate_is_never_bulk():
    volume = Volume()
    marks = {volume.add("a", 1000, NOW + 1000 * n // BULK_RATE) for n in range(100 * BULK_RATE)}
    assert marks == {REGULAR}


def test_messages_that_are_due_do_not_count():
    volume = Volume()
    assert {volume.add("a", 0, NOW) for _ in range(1000)} == {REGULAR}
    assert volume.add("a", 1000, NOW) is REGULAR


def test_a_flood_is_bulk_after_its_first_messages_and_other_routes_are_not():
    volume = Volume()
    assert [volume.add("a", 1000, NOW) for _ in range(1000)] == [REGULAR] * 200 + [LAST] * 800
    assert volume.add("b", 1000, NOW) is REGULAR


@pytest.mark.parametrize(("count", "lasts_ms"), [(1000, 5000), (100_000, LONGEST_BULK_MS)])
def test_later_messages_follow_a_flood_until_it_is_sure_to_have_passed(count, lasts_ms):
    volume = Volume()
    for _ in range(count):
        volume.add("a", 1000, NOW)
    assert volume.add("a", 1000, NOW + lasts_ms - 1) is LAST
    assert volume.add("a", 1000, NOW + lasts_ms + 10) is REGULAR


def test_a_clock_that_was_set_back_does_not_make_a_route_bulk_for_good():
    volume = Volume()
    volume.add("a", 1000, NOW + 10**9)
    volume.add("a", 1000, NOW)
    assert volume.add("a", 1000, NOW + LONGEST_BULK_MS) is REGULAR


def test_a_flood_whose_order_is_of_no_account_takes_both_queues():
    volume = Volume()
    marks = Counter(volume.add("a", 1000, NOW, keeps_order=False) for _ in range(200 + 1280))
    assert marks == {REGULAR: 200, LAST: 640, OTHER_LAST: 640}
