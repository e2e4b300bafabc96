import random

import pytest

from twopool.policy.prefetch import MOST_BYTES, MOST_PREFETCH, Prefetch

SLOTS, MOST_AHEAD, TICK = 16, 2000, 0.05


def prefetch(places=SLOTS):
    return Prefetch(SLOTS, places, MOST_AHEAD, MOST_AHEAD)


def follow(policy, per_second, seconds=3, aside=0):
    """The prefetch at each tick."""
    counts = []
    for _ in range(int(seconds / TICK)):
        policy.handled.note(per_second * TICK, TICK)
        counts.append(policy.adjust(aside, moving=0, held=0))
    return counts


def test_it_is_deep_for_a_fast_handler_and_shrinks_when_that_slows_down():
    policy = prefetch()
    assert follow(policy, 50_000)[-1] >= MOST_AHEAD / 1.5
    assert follow(policy, 64, seconds=5)[-1] <= 2 * (SLOTS + 7)


def test_a_slow_handler_gets_about_a_tenth_of_a_second_beyond_its_slots():
    assert SLOTS < max(follow(prefetch(), 64)) <= SLOTS + 7


def test_one_quick_run_proves_little():
    policy = prefetch()
    policy.handled.note(1, 1e-6)
    assert policy.adjust(0, 0, 0) <= 2 * SLOTS


def test_a_speed_that_wavers_does_not_keep_replacing_the_consumer():
    policy = prefetch()
    counts = [n for speed in (5000, 6000, 4000) * 5 for n in follow(policy, speed, seconds=0.5)]
    assert len(set(counts)) == 1


def test_buffers_and_waiting_copies_come_on_top_within_the_protocols_limit():
    assert prefetch(places=1000).adjust(0, 0, 0) > 1000
    assert follow(prefetch(), 1, aside=500)[-1] > SLOTS + 500
    assert prefetch(places=10**6).adjust(0, 0, 0) == MOST_PREFETCH


def test_large_messages_cap_it_at_once_but_leave_every_slot_one():
    policy = prefetch()
    follow(policy, 50_000)
    policy.weigh(1, 1 << 20)
    assert policy.adjust(0, 0, 0) == MOST_BYTES >> 21
    policy.weigh(1, MOST_BYTES)
    assert policy.adjust(0, 0, 0) == SLOTS + 1
    policy.weigh(1000, 100_000)
    assert policy.adjust(0, 0, 0) >= MOST_AHEAD


def test_a_surplus_is_worked_off_before_the_smaller_consumer_starts():
    policy = prefetch()
    follow(policy, 50_000)
    policy.handled.note(64, 10)
    count = policy.adjust(0, 0, held=2000)
    assert policy.asked == 1
    policy.adjust(0, 0, held=count)
    assert policy.asked == count


@pytest.mark.parametrize("seed", range(20))
def test_all_consumers_together_keep_to_the_cap_while_nothing_is_acknowledged(seed):
    chance, size = random.Random(seed), 100_000
    policy = prefetch()
    policy.weigh(1, size)
    asked, held, on_the_way = policy.asked, 0, policy.asked
    for _ in range(200):
        arrived = chance.randint(0, on_the_way)
        held, on_the_way = held + arrived, on_the_way - arrived
        policy.handled.note(arrived, chance.choice([0.001, TICK, 1]))
        policy.adjust(0, moving=held, held=held)
        if policy.asked != asked:
            asked = policy.asked
            on_the_way += asked
    assert SLOTS < held + on_the_way <= MOST_BYTES / size
