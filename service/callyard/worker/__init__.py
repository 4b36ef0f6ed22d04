"""The worker: it feeds the correlator, calls the model, and commits what the correlator decides.

    intake ──► partition (correlator) ──► outbox ──► transactions ──► Kafka
    timers ──►      ▲      │
                    └ model calls

Nothing that the correlator decides is visible until its transaction commits, with one exception: a model call goes
out at once, since a crash can only make it happen twice.
"""

from callyard.worker.worker import Worker

__all__ = ["Worker"]
