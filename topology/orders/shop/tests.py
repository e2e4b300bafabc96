from django.core import mail
from django.test import TransactionTestCase

from twopool.django import app
from twopool.testing import Harness


class OrderTest(TransactionTestCase):
    def test_an_order_is_confirmed_once_and_followed_up_after_a_week(self):
        with Harness(app) as harness:
            harness.redeliver("placed")
            self.client.post("/orders", {"email": "ann@example.com", "item": "tea"})
            harness.advance("6d")
            assert [each.subject for each in mail.outbox] == ["Your tea is on its way"]
            harness.drain()
        assert [each.subject for each in mail.outbox[1:]] == ["How was your tea?"]
