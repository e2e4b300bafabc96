"""The outbox's table. It is a stored format, and the same as SQLAlchemy's."""

from django.db import models

from twopool.outbox.rows import TABLE


class OutboxMessage(models.Model):
    """A message that a relay has yet to publish."""

    id = models.BigAutoField(primary_key=True)
    state = models.CharField(max_length=16)
    error = models.TextField(null=True)
    created_ms = models.BigIntegerField()
    namespace = models.CharField(max_length=60)
    route = models.CharField(max_length=60)
    pool = models.CharField(max_length=16)
    message_id = models.CharField(max_length=255)
    properties = models.BinaryField()
    body = models.BinaryField()

    class Meta:
        db_table = TABLE
        default_permissions = ()
        indexes = (models.Index(fields=["state", "id"], name=f"{TABLE}_state"),)

    def __str__(self) -> str:
        return f"{self.route} {self.message_id} ({self.state})"
