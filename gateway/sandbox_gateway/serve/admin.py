"""The admin listener: a health check and Prometheus metrics. It reads, and changes nothing."""

import asyncio
import socket

from aiohttp import web

from sandbox_gateway.serve.counters import DECISIONS, DOMAINS, Row

# No label holds text from a sandbox, so none can add series or lines.
_TOTALS = (
    ("violations_total", "counter", "violations", "Refusals that count as violations."),
    ("upstream_errors_total", "counter", "upstream errors", "Allowed requests that failed."),
    ("tokens_total", "counter", "tokens", "Inference tokens used."),
    ("worker_restarts_total", "counter", "restarts", "Workers that died and were replaced."),
    ("sandboxes", "gauge", "sandboxes", "Sandboxes attached."),
    ("connections", "gauge", "connections", "Open client connections."),
    ("audit_faults", "gauge", "audit faults", "Workers that cannot write the audit log."),
)


def metrics(rows: list[Row]) -> str:
    decisions = {
        f'{{domain="{domain}",decision="{decision}"}}': sum(r[f"{domain} {decision}"] for r in rows)
        for domain in DOMAINS
        for decision in DECISIONS
    }
    families = [
        ("decisions_total", "counter", "Requests, look-ups and packets decided.", decisions),
        *(
            (name, kind, text, {"": sum(r[cell] for r in rows)})
            for name, kind, cell, text in _TOTALS
        ),
        ("workers", "gauge", "Workers that are serving.", {"": sum(row.alive for row in rows)}),
    ]
    lines = []
    for short, kind, text, samples in families:
        name = f"sandbox_gateway_{short}"
        lines += [f"# HELP {name} {text}", f"# TYPE {name} {kind}"]
        lines += [f"{name}{labels} {value}" for labels, value in samples.items()]
    return "\n".join(lines) + "\n"


def sickness(rows: list[Row]) -> str | None:
    if any(row["audit faults"] for row in rows):
        return "the audit log cannot be written"
    if not all(row.alive for row in rows):
        return "a worker is starting, draining or stuck"
    return None


async def serve_admin(listener: socket.socket, rows: list[Row], stop: asyncio.Event) -> None:
    async def get_health(_: web.Request) -> web.Response:
        cause = sickness(rows)
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ok'}\n")

    async def get_metrics(_: web.Request) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=metrics(rows).encode(), headers={"content-type": kind})

    app = web.Application()
    app.add_routes([web.get("/healthz", get_health), web.get("/metrics", get_metrics)])
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    await stop.wait()
    await runner.cleanup()
