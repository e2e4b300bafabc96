"""Stage 3: what runs next. Nothing in this package does I/O, and time is passed in."""

from twopool.pipeline.schedule.scheduler import Scheduler

__all__ = ["Scheduler"]
