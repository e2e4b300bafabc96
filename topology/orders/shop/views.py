from django.db import transaction
from django.forms import modelform_factory
from django.http import JsonResponse
from django.views.decorators.http import require_POST

from shop.models import Order
from twopool.django import publish

OrderForm = modelform_factory(Order, fields=["email", "item"])


@require_POST
def place_order(request):
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    with transaction.atomic():
        order = form.save()
        publish("placed", order.pk)
    return JsonResponse({"id": order.pk}, status=201)
