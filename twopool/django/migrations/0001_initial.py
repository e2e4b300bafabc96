from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="OutboxMessage",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("state", models.CharField(max_length=16)),
                ("error", models.TextField(null=True)),
                ("created_ms", models.BigIntegerField()),
                ("namespace", models.CharField(max_length=60)),
                ("route", models.CharField(max_length=60)),
                ("pool", models.CharField(max_length=16)),
                ("message_id", models.CharField(max_length=255)),
                ("properties", models.BinaryField()),
                ("body", models.BinaryField()),
            ],
            options={
                "db_table": "twopool_outbox",
                "default_permissions": (),
                "indexes": [models.Index(fields=["state", "id"], name="twopool_outbox_state")],
            },
        ),
    )
