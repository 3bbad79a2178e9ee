"""Processes that run the turns which others enqueue."""

from handrail.errors import needs_extra

with needs_extra("postgres", "a worker"):
    from handrail.workers.worker import Worker

__all__ = ["Worker"]
