from twopool.policy.prefetch import MOST_BYTES, MOST_PREFETCH, Prefetch

SLOTS, MOST_AHEAD, TICK = 16, 2000, 0.05


def prefetch(places=SLOTS):
    return Prefetch(SLOTS, places, MOST_AHEAD)


def follow(policy, per_second, seconds=3, aside=0):
    """The prefetch at each tick."""
    counts = []
    for _ in range(int(seconds / TICK)):
        policy.handled.note(per_second * TICK, TICK)
        counts.append(policy.adjust(aside, moving=0))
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
    assert policy.adjust(0, 0) <= 2 * SLOTS


def test_a_speed_that_wavers_does_not_keep_replacing_the_consumer():
    policy = prefetch()
    counts = [n for speed in (5000, 6000, 4000) * 5 for n in follow(policy, speed, seconds=0.5)]
    assert len(set(counts)) == 1


def test_buffers_and_waiting_copies_come_on_top_within_the_protocols_limit():
    assert prefetch(places=1000).adjust(0, 0) > 1000
    assert follow(prefetch(), 1, aside=500)[-1] > SLOTS + 500
    assert prefetch(places=10**6).adjust(0, 0) == MOST_PREFETCH


def test_large_messages_cap_it_at_once_but_leave_every_slot_one():
    policy = prefetch()
    follow(policy, 50_000)
    policy.weigh(1, 1 << 20)
    assert policy.adjust(0, 0) == MOST_BYTES >> 20
    policy.weigh(1, MOST_BYTES)
    assert policy.adjust(0, 0) == SLOTS + 1
    policy.weigh(1000, 100_000)
    assert policy.adjust(0, 0) >= MOST_AHEAD
