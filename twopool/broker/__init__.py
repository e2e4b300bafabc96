"""The only code that holds an AMQP or HTTP client."""
