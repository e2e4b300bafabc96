"""Two pools of workers for RabbitMQ."""
