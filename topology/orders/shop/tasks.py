from django.core.mail import send_mail

from shop.models import Order

try:
    from django.tasks import task
except ImportError:  # before Django 6
    from django_tasks import task


@task
def ask_for_review(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    send_mail(f"How was your {order.item}?", "Tell us.", None, [order.email])
