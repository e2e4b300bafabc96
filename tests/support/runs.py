"""Measuring runs that have ended."""


def most_at_once(runs):
    changes = sorted([(run.at, 1) for run in runs] + [(run.ended, -1) for run in runs])
    now = most = 0
    for _, change in changes:
        most = max(most, now := now + change)
    return most
