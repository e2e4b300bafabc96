import pytest

from twopool.envelope import Demotion, Envelope
from twopool.notes import Notes, Place, Reason
from twopool.policy import moves
from twopool.policy.admission import admit, with_absolute_times
from twopool.wire.properties import Properties

NOW = 1_000_000


def arrive(place=Place.PRIMARY, notes=None, demote_after=None, **facts):
    envelope = Envelope(Properties(), b"", Notes(**notes or {}), **facts)
    envelope.notes = with_absolute_times(envelope, NOW, demote_after)
    return admit(envelope, place, NOW)


@pytest.mark.parametrize(
    ("notes", "delay_ms"),
    [({"delay": 500}, 501), ({"due": NOW + 9}, 9), ({"due": 1}, 0), ({"pool": "secondary"}, 0)],
)
def test_a_scheduled_message_leaves_the_primary_pool(notes, delay_ms):
    move = arrive(notes=notes)
    assert (move.place, move.delay_ms, move.notes.delay) == (Place.SECONDARY, delay_ms, None)


def test_the_secondary_pool_runs_a_message_only_once_it_is_due():
    assert arrive(Place.SECONDARY, {"due": NOW}) == Notes(due=NOW)
    assert arrive(Place.SECONDARY, {"due": NOW + 1}).delay_ms == 1


def test_nonsense_parks_a_message_only_where_it_hides_a_time():
    assert arrive(nonsense=["due"]).notes.reason == Reason.INVALID
    assert arrive(nonsense=["attempts"]) == Notes()


def test_an_expiration_becomes_a_deadline():
    assert arrive(ttl_ms=700) == Notes(expires=NOW + 700)
    assert arrive(notes={"expires": NOW - 1}).notes.reason == Reason.EXPIRED


@pytest.mark.parametrize("demote_after", [None, 5, 9])
def test_a_message_whose_own_expiry_moved_it_has_expired(demote_after):
    move = arrive(Place.SECONDARY, demote_after=demote_after, demotion=Demotion(NOW + 900, 5000))
    assert move.notes.reason == Reason.EXPIRED


def test_a_demoted_message_keeps_what_is_left_of_its_expiry():
    notes = arrive(Place.SECONDARY, demote_after=2, demotion=Demotion(NOW - 1000, 5000))
    assert notes == Notes(expires=NOW + 2000)


def test_only_returns_from_the_suspect_queue_count_towards_parking():
    assert arrive(returns=1) == Notes()
    assert arrive(returns=99).place is Place.SUSPECT
    assert arrive(Place.SUSPECT, returns=2) == Notes(crashes=2)
    assert arrive(Place.SUSPECT, {"crashes": 1}, returns=2).notes.reason == Reason.CRASHED


def test_a_release_never_adds_up_to_suspicion():
    assert moves.release(Notes(), Place.PRIMARY, returns=0) is None
    assert moves.release(Notes(), Place.PRIMARY, returns=1).place is Place.PRIMARY
    assert moves.release(Notes(), Place.SUSPECT, returns=0).place is Place.SUSPECT


def test_a_redelivery_loses_its_stamp():
    assert arrive(Place.SECONDARY, {"stamp": "c:1"}).stamp == "c:1"
    assert arrive(Place.SECONDARY, {"stamp": "c:1"}, returns=1).stamp is None
