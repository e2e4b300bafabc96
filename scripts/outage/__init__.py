"""The demo: a provider's outage, on a private broker. Run `scripts/demo`."""
