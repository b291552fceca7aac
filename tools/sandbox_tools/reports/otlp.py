"""Send events to an OpenTelemetry collector, as log records over OTLP/HTTP."""

import itertools
import json
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.logs import LogRecord, SeverityNumber
from opentelemetry.sdk.logs import ReadableLogRecord
from opentelemetry.sdk.logs.export import LogRecordExportResult
from opentelemetry.sdk.resources import Resource

from sandbox_gateway.link.events import Event
from sandbox_policy.errors import PolicyError, printable
from sandbox_tools.reports.events import time_of

_ATTRIBUTES = "sandbox", "policy", "kind", "domain", "decision"
_LONGEST_PAUSE = 30


class Collector:
    """The SDK's own batching drops records when it falls behind. Ours wait in the log."""

    def __init__(self, url: str | None, patient: bool) -> None:
        self._exporter = OTLPLogExporter(
            url and f"{url.rstrip('/').removesuffix('/v1/logs')}/v1/logs"
        )
        self._resource = Resource.create({"service.name": "sandbox-gateway"})
        self._patient = patient

    def send(self, batch: Iterable[tuple[Event, Mapping[str, Any]]]) -> None:
        """Each event with its body. Returns once the collector has taken them."""
        records = [ReadableLogRecord(_record(*pair), self._resource) for pair in batch]
        for attempt in itertools.count():
            if self._exporter.export(records) is LogRecordExportResult.SUCCESS:
                return
            if not self._patient:
                fix = "check the URL and OTEL_EXPORTER_OTLP_HEADERS; --follow keeps trying"
                raise PolicyError("the collector did not take the events", fix)
            print("the collector did not take the events; trying again", file=sys.stderr)
            time.sleep(min(attempt, _LONGEST_PAUSE))


def _record(event: Event, body: Mapping[str, Any]) -> LogRecord:
    moment = time_of(event)
    severity = SeverityNumber.INFO if event["decision"] == "allow" else SeverityNumber.WARN
    labels = {f"sandbox_gateway.{name}": printable(str(event.get(name))) for name in _ATTRIBUTES}
    return LogRecord(
        timestamp=round(moment.timestamp() * 1000) * 1_000_000 if moment else None,
        severity_number=severity,
        severity_text=severity.name,
        body=json.dumps(body),  # As ASCII: protobuf refuses a file name that is not UTF-8.
        attributes={"log.record.uid": str(event.get("hash", "")), **labels},
    )
