import pytest

from twopool.envelope import Demotion, Envelope
from twopool.headers import Headers, QueueRole, Reason
from twopool.policy import moves
from twopool.policy.admission import admit, with_absolute_times
from twopool.wire.properties import Properties

NOW = 1_000_000


def arrive(role=QueueRole.PRIMARY, headers=None, demote_after=None, **facts):
    envelope = Envelope(Properties(), b"", Headers(**headers or {}), **facts)
    envelope.headers = with_absolute_times(envelope, NOW, demote_after)
    return admit(envelope, role, NOW)


@pytest.mark.parametrize(
    ("headers", "delay_ms"),
    [({"delay": 510}, 511), ({"due": NOW + 9}, 9), ({"due": 1}, 0), ({"pool": "secondary"}, 0)],
)
def test_a_scheduled_message_leaves_the_primary_pool(headers, delay_ms):
    move = arrive(headers=headers)
    assert (move.role, move.delay_ms, move.headers.delay) == (QueueRole.SECONDARY, delay_ms, None)


def test_the_secondary_pool_runs_a_message_only_once_it_is_due():
    assert arrive(QueueRole.SECONDARY, {"due": NOW}) == Headers(due=NOW)
    assert arrive(QueueRole.SECONDARY, {"due": NOW + 1}).delay_ms == 1


def test_an_invalid_header_parks_a_message_only_where_it_hides_a_time():
    assert arrive(invalid_headers=["due"]).headers.reason == Reason.INVALID
    assert arrive(invalid_headers=["attempts"]) == Headers()


def test_an_expiration_becomes_a_deadline():
    assert arrive(ttl_ms=700) == Headers(expires=NOW + 700)
    assert arrive(headers={"expires": NOW - 1}).headers.reason == Reason.EXPIRED


def test_an_expiration_counts_from_when_the_producer_says_that_it_was_sent():
    assert arrive(headers={"sent": NOW - 600}, ttl_ms=700).expires == NOW + 100
    for wrong in (NOW + 600, NOW - 5000):
        assert arrive(headers={"sent": wrong}, ttl_ms=700).expires == NOW + 700


@pytest.mark.parametrize("demote_after", [None, 5, 9])
def test_a_message_whose_own_expiry_moved_it_has_expired(demote_after):
    move = arrive(
        QueueRole.SECONDARY, demote_after=demote_after, demotion=Demotion(NOW + 900, 5000)
    )
    assert move.headers.reason == Reason.EXPIRED


def test_a_demoted_message_keeps_what_is_left_of_its_expiry():
    headers = arrive(QueueRole.SECONDARY, demote_after=2, demotion=Demotion(NOW - 1000, 5000))
    assert headers == Headers(expires=NOW + 2000)


def test_only_returns_from_the_suspect_queue_count_towards_parking():
    assert arrive(returns=1) == Headers()
    assert arrive(returns=99).role is QueueRole.SUSPECT
    assert arrive(QueueRole.SUSPECT, returns=2) == Headers(crashes=2)
    assert arrive(QueueRole.SUSPECT, {"crashes": 1}, returns=2).headers.reason == Reason.CRASHED


def test_a_release_never_adds_up_to_suspicion():
    assert moves.release(Headers(), QueueRole.PRIMARY, returns=0) is None
    assert moves.release(Headers(), QueueRole.PRIMARY, returns=1).role is QueueRole.PRIMARY
    assert moves.release(Headers(), QueueRole.SUSPECT, returns=0).role is QueueRole.SUSPECT


def test_a_redelivery_loses_its_stamp():
    assert arrive(QueueRole.SECONDARY, {"stamp": "c:1"}).stamp == "c:1"
    assert arrive(QueueRole.SECONDARY, {"stamp": "c:1"}, returns=1).stamp is None
