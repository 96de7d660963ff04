"""The service's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics:
    """No label takes its value from a client, so the number of series is bounded."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.responses = Counter("opgauge_responses", "Responses, by HTTP status.", ["code"], registry=registry)
        self.submissions = Counter("opgauge_submissions", "Submissions that have ended.", ["ending"], registry=registry)
        self.results = Counter("opgauge_results", "Results that were answered.", ["status"], registry=registry)
        self.seconds = Histogram(
            "opgauge_submission_seconds", "From a submission to its answer.", buckets=_SECONDS, registry=registry
        )
        self.open = Gauge("opgauge_open_submissions", "Submissions that are waiting or running.", registry=registry)
        self.workers = Gauge("opgauge_workers", "Workers, over all devices.", registry=registry)
        self.stored = Gauge("opgauge_stored_bytes", "The size of the answers that are kept.", registry=registry)
        for ending in ("passed", "failed", "cancelled", "error"):
            self.submissions.labels(ending)
