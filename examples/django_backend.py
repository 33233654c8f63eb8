"""A Django backend that sells pictures. An order and its job commit together, or not at all.

With ORCHESTRATOR_DATABASE_URL and ORCHESTRATOR_STORAGE_URL set, a route `image` and a worker:

    pip install . django
    python examples/django_backend.py 8000
    curl localhost:8000/orders/1 -H 'X-User: ann' -d 'prompt=a fox'
    curl localhost:8000/orders/1 -H 'X-User: ann'
    curl localhost:8000/orders/1/image -H 'X-User: ann' -o fox.png

The header X-User is a stand-in for `request.user`: anybody can claim to be anybody.
"""

import os
import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.db import IntegrityError, connection, models, transaction
from django.http import HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

from orchestrator import Client, InvalidRequest, LimitReached

parts = conninfo_to_dict(os.environ["ORCHESTRATOR_DATABASE_URL"])
database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"], "OPTIONS": parts}
settings.configure(
    DATABASES={"default": database}, ROOT_URLCONF=__name__, ALLOWED_HOSTS=["localhost", "127.0.0.1"]
)
django.setup()
client = Client()


class Order(models.Model):
    customer = models.TextField()
    number = models.IntegerField()
    job_id = models.UUIDField()

    class Meta:
        app_label = "shop"
        unique_together = ("customer", "number")


def place_order(user, number, prompt):
    try:
        with transaction.atomic():
            job = client.enqueue(prompt, route="image", owner=user, connection=connection)
            Order.objects.create(customer=user, number=number, job_id=job.id)
    except IntegrityError:  # The job is rolled back with the order.
        return JsonResponse({"detail": "you have an order with that number"}, status=409)
    except (InvalidRequest, LimitReached) as error:
        status = 429 if isinstance(error, LimitReached) else 400
        return JsonResponse({"detail": str(error)}, status=status)
    return JsonResponse({"number": number, "status": job.status}, status=201)


def job_of_order(request, number):
    user = request.headers.get("x-user", "")
    return client.get(get_object_or_404(Order, customer=user, number=number).job_id, owner=user)


def order(request, number):
    if request.method == "POST":
        return place_order(request.headers.get("x-user", ""), number, request.POST.get("prompt"))
    job = job_of_order(request, number)
    return JsonResponse({"status": job.status, "error": job.error and job.error.code})


def image(request, number):
    job = job_of_order(request, number)
    if not job.outputs:
        return JsonResponse({"detail": f"the order has no image: it is {job.status}"}, status=404)
    return HttpResponse(client.read(job.outputs[0]), content_type=job.outputs[0].mime_type)


urlpatterns = [path("orders/<int:number>", order), path("orders/<int:number>/image", image)]

if __name__ == "__main__":
    if Order._meta.db_table not in connection.introspection.table_names():
        with connection.schema_editor() as editor:  # In place of your migrations.
            editor.create_model(Order)
    call_command("runserver", *sys.argv[1:], use_reloader=False)
