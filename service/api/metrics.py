"""The store's figures in Prometheus's formats. No label holds a tensor's name."""

import importlib
import sys
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response

import tensorlib as tl

from ..store.engine import Engine
from ..tally import BOUNDS, Tally
from ..work import background
from .exchange import engine_of
from .openapi import responses

if TYPE_CHECKING:
    from prometheus_client import Metric

router = APIRouter(tags=["status"])

_TEXT = {"schema": {"type": "string"}}
_STATES = ("stored", "linked", "queued", "channels", "shared", "retired", "drafts", "pooled")
# A field of Stats, the metric's name, and its help.
_GAUGES = (
    ("capacity", "capacity_bytes", "The most memory that the store may use."),
    ("free", "free_bytes", "What can be stored without evicting or spilling."),
    ("spilled", "spilled_bytes", "Tensors that were moved to disk."),
    ("objects", "objects", "Named tensors and bundles."),
    ("queue_items", "queue_items", "Items waiting in all queues."),
    ("damaged", "damaged_files", "Files that recovery set aside."),
    ("huge_pages", "huge_pages_enabled", "1 if large tensors get huge pages."),
    ("leases", "leases_enabled", "1 if the service can tell which tensors are held."),
)
_COUNTERS = (
    ("refusals", "Requests refused for want of room."),
    ("evictions", "Evictable tensors dropped to make room."),
    ("spills", "Tensors moved to disk to make room."),
    ("restores", "Spilled tensors brought back."),
    ("reuses", "Writes that took a file from the pool."),
)


class _Collector:
    """Reads the engine's own counts when scraped, so that requests pay nothing for it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client import ProcessCollector
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        stats = self._engine.stats()
        build = GaugeMetricFamily("tensorlib_build_info", "The release.", labels=["version"])
        build.add_metric([tl.__version__], 1)
        yield build
        used = GaugeMetricFamily("tensorlib_used_bytes", "Memory in use.", labels=["state"])
        for state in _STATES:
            used.add_metric([state], getattr(stats, state))
        yield used
        for field, name, text in _GAUGES:
            yield GaugeMetricFamily(f"tensorlib_{name}", text, getattr(stats, field))
        for field, text in _COUNTERS:
            yield CounterMetricFamily(f"tensorlib_{field}", text, getattr(stats, field))
        yield from _operations(self._engine.tally)
        yield from ProcessCollector(registry=None).collect()


def _operations(tally: Tally) -> Iterator["Metric"]:
    from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily

    labels = ["transport", "operation"]
    bounds = [*map(str, BOUNDS), "+Inf"]
    durations = HistogramMetricFamily(
        "tensorlib_operation_duration_seconds",
        "From a request's arrival to the start of its reply, waiting included.",
        labels=labels,
    )
    for key, timings in sorted(tally.timings.items()):
        buckets = list(zip(bounds, accumulate(timings.buckets), strict=True))
        durations.add_metric(key, buckets, timings.seconds)
    yield durations
    errors = CounterMetricFamily(
        "tensorlib_operation_errors",
        "Failed requests, by exception or HTTP status.",
        labels=[*labels, "error"],
    )
    for failure, count in sorted(tally.errors.items()):
        errors.add_metric(failure, count)
    yield errors


@router.get(
    "/metrics",
    response_class=Response,
    responses=responses({"content": {"text/plain": _TEXT, "application/openmetrics-text": _TEXT}}),
)
async def get_metrics(request: Request) -> Response:
    """Prometheus metrics: memory by state, operations and their latency, and signs of pressure."""
    # Here, so that a service that nobody scrapes never loads it.
    if "prometheus_client.core" not in sys.modules:
        await background.in_thread(importlib.import_module, "prometheus_client.core")
    from prometheus_client.exposition import choose_encoder

    try:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
    except TypeError:  # some releases of it, for a version that is not a number
        encode, media_type = choose_encoder("")
    return Response(encode(_Collector(engine_of(request))), media_type=media_type)
