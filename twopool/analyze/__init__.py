"""Measuring repeated work: a tap records a trace, which is profiled and replayed for advice."""
