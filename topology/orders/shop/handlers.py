from datetime import timedelta

from django.core.mail import send_mail
from django.db import transaction
from django.utils import timezone

from shop.models import Order
from shop.tasks import ask_for_review
from twopool import Message
from twopool.django import app


@app.handler("placed")
@transaction.atomic
def confirm(message: Message[int]) -> None:
    order = Order.objects.select_for_update().get(pk=message.data)
    if order.confirmed:  # a message can come twice
        return
    order.confirmed = True
    order.save()
    # If the mail fails, this is rolled back with the rest, and the retry enqueues it again.
    ask_for_review.using(run_after=timezone.now() + timedelta(days=7)).enqueue(order.pk)
    send_mail(f"Your {order.item} is on its way", "Thank you.", None, [order.email])
