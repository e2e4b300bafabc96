"""Measuring runs that have ended."""

from bisect import bisect_left


def most_in_a_period(times, period):
    times = sorted(times)
    return max(bisect_left(times, at + period) - index for index, at in enumerate(times))


def most_overlapping(spans):
    changes = sorted(change for began, ended in spans for change in ((began, 1), (ended, -1)))
    now = most = 0
    for _, change in changes:
        most = max(most, now := now + change)
    return most


def most_at_once(runs):
    """Of the harness's runs."""
    return most_overlapping((run.at, run.ended) for run in runs)
