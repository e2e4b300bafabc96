"""Messages that workers send at set times. Each such time is a tick."""
