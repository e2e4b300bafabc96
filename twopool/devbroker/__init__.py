"""A private, throwaway RabbitMQ on loopback, for `twopool broker` and for tests."""
