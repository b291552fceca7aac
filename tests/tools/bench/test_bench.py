"""That the benchmark runs and reports. No figure is held to a bound here."""

import json
import os
import subprocess

import pytest

from sandbox_policy import parse_policy
from sandbox_tools.bench import clients, harness, lab, report, rules, servers, workspaces
from sandbox_tools.bench.figures import BenchError, Figures
from sandbox_tools.bench.proxies import GATEWAY, measure_proxies
from support.gateway import COMMAND


@pytest.fixture
def small(monkeypatch):
    ordinary = rules.ordinary_rules
    monkeypatch.setattr("sandbox_tools.bench.proxies.ordinary_rules", lambda n: ordinary(9))
    monkeypatch.setattr(rules, "SIZES", (10, 1000))


def test_rules_are_measured_at_each_size_and_for_the_user_s_policy(small):
    figures = Figures()
    rules.measure_rules(figures, 1, parse_policy(rules.policy_text(["ANY *.a.test/* -> allow"])))
    for case in ("ordinary, 10 rules", "plain scan, 1,000 rules", "your policy"):
        assert (
            0 < figures.median("rules", case, "p50, µs") <= figures.median("rules", case, "p99, µs")
        )


def test_installed_proxies_are_measured_and_a_missing_one_is_named(small, monkeypatch):
    find = lab.find_program
    monkeypatch.setattr(
        lab, "find_program", lambda name: None if name == "mitmdump" else find(name)
    )
    figures, before = Figures(), lab.family(os.getpid())
    measure_proxies(figures, 1, 0.2, None)
    for name in (GATEWAY, "nginx", "Squid"):
        assert figures.median("proxy", name, "CPU per request, µs") > 0
    for name in (f"{GATEWAY}, HTTP/2", f"{GATEWAY}, HTTP/1.1", "nginx, HTTP/2"):
        assert figures.median("http2", name, "CPU per MiB, µs") > 0
    assert "| CPU per request, HTTP/2 to HTTP/1.1 " in report.as_text(figures)
    assert "Skipped mitmproxy: mitmdump is not on PATH" in report.as_text(figures)
    assert set(lab.family(os.getpid())) <= set(before)


def test_a_proxy_that_ignores_its_rules_gets_no_figure(small, monkeypatch):
    wide = servers._NGINX_PROXY.replace("location / { return 403; }", "").replace("/v1/ {", "/ {")
    monkeypatch.setattr(servers, "_NGINX_PROXY", wide)
    monkeypatch.setattr(lab, "find_program", {"nginx": lab.find_program("nginx")}.get)
    with pytest.raises(BenchError, match="nginx failed: got 200, not 403"):
        measure_proxies(Figures(), 1, 0.2, None)


@pytest.mark.long
def test_a_workspace_is_measured_apart_from_the_user_s_own(monkeypatch, tmp_path):
    monkeypatch.setattr(workspaces, "FILES", 100)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    workspaces.measure_workspaces(figures := Figures(), 1)
    assert [target["value"] for target in report.targets(figures)] == [
        figures.median("workspace", workspaces.HIDING, "wall time, ms")
    ]
    assert workspaces.FIRST in report.as_text(figures) and not any(tmp_path.iterdir())


def test_a_ratio_past_its_bound_is_reported_as_missed():
    figures = Figures()
    for name, costs in {
        GATEWAY: [100, 90, 500],
        "nginx": [50, 45, 99],
        "Squid": [250, 900, 500],
    }.items():
        for cost in costs:
            figures.add("proxy", name, {"CPU per request, µs": cost})
    assert [(t["value"], t["met"]) for t in report.targets(figures)] == [(2.5, True), (2, False)]


def test_the_command_writes_a_table_json_and_a_plot(tmp_path):
    flags = ["--only=sandbox", "--rounds=1", "--sandboxes=2", "--json=b.json", "--plot=b.png"]
    env = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)}
    done = subprocess.run(
        [COMMAND, "bench", *flags], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    figures = json.loads((tmp_path / "b.json").read_text())["figures"]
    assert {"sandbox-run true", "bwrap true", "Sandbox.run(true)"} <= figures["start"].keys()
    assert "2 live sandboxes" in done.stdout
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_new_sandboxes_and_real_clients_are_measured_beside_their_peers(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for module, name in ((harness, "AT_ONCE"), (harness, "FILES"), (clients, "_PACKAGES")):
        monkeypatch.setattr(module, name, 2)
    figures = Figures()
    harness.measure_harness(figures, 1)
    clients.measure_clients(figures, 1)
    assert figures.skipped == {}
    for name in (harness.NEW, harness.PEER):
        assert (
            0 < figures.median("burst", name, "p50, ms") <= figures.median("burst", name, "p99, ms")
        )
    for name in ("uv pip install", "git clone"):
        assert figures.ratio("clients", f"{name}, inside", f"{name}, outside", "wall time, ms") > 0
    assert "| From a snapshot, to from none " in report.as_text(figures)
