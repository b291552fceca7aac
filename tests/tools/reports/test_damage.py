"""A torn line spoils no other, and no log can exhaust its reader."""

import os
import resource

import pytest

from sandbox_gateway.link.audit.reader import MOST_NAMED, read_events
from sandbox_gateway.link.audit.verify import verify
from sandbox_gateway.link.audit.writer import AuditWriter, open_log
from sandbox_runner.host import evidence
from sandbox_tools.reports import page
from support.authoring import allowed, refused, write_log
from support.gateway import cli

READERS = ("audit show", "audit report", "policy suggest")


@pytest.mark.parametrize("writer", ["this release", "one that starts no line"])
def test_readers_name_a_torn_line_and_go_on(tmp_path, writer):
    log = write_log(tmp_path / "log", [allowed("GET https://before.test/")])
    whole = log.read_bytes()
    log.write_bytes(whole + whole[:70])
    write_log(log, [allowed("GET https://after.test/")])
    assert log.read_bytes().splitlines()[2] == whole[:70]
    if writer != "this release":
        log.write_bytes(log.read_bytes().replace(whole[:70] + b"\n", whole[:70]))
    for command in READERS:
        done = cli(*command.split(), log)
        assert done.returncode == 0 and f"{log}:3:" in done.stderr
        assert "before.test" in done.stdout and "after.test" in done.stdout
    verdict = verify(log)
    assert (verdict.events, [fault.line for fault in verdict.faults]) == (4, [3])


def test_a_line_that_another_writer_has_passed_is_written_again_whole(tmp_path, monkeypatch):
    def short(fd, data):
        monkeypatch.setattr(os, "write", lambda *_: os.close(-1))
        return write(fd, data[:50])

    log, write = tmp_path / "log", os.write
    first, second = (AuditWriter(open_log(log), "box", "digest") for _ in "12")
    monkeypatch.setattr(os, "write", short)
    first.record(allowed("GET https://first.test/"))
    monkeypatch.undo()
    assert first.error
    second.record(allowed("GET https://second.test/"))
    verdict = verify(log, expect=[first.close(), second.close()])
    assert (verdict.events, [fault.line for fault in verdict.faults]) == (4, [1])


@pytest.mark.parametrize("command", [*READERS, "audit verify", "audit show --follow"])
def test_an_endless_line_is_refused_by_its_limit(command):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))

    done = cli(*command.split(), "/dev/zero", preexec_fn=cap)
    assert done.returncode == 2 and "/dev/zero:1: this line is longer than 8 MiB" in done.stderr


def test_what_is_kept_of_bad_lines_is_bounded(tmp_path, capsys):
    log = write_log(tmp_path / "log", [allowed("GET https://a.test/")])
    log.write_bytes(log.read_bytes() + b"junk\n" * 5000)
    assert len(list(read_events(log))) == 2
    assert len(capsys.readouterr().err.splitlines()) == MOST_NAMED + 1
    assert len(verify(log).faults) == 1001


def test_a_reports_tallies_stop_growing_and_lose_no_count(monkeypatch):
    monkeypatch.setattr(page, "_KEYS", 50)
    totals = page.Totals()
    for n in range(600):
        stamp = {"time": f"2030-01-01T00:{n // 60:02}:{n % 60:02}Z", "policy": "p", "sandbox": "s"}
        totals.add(refused(f"GET https://{n}.test/") | stamp)
    assert max(map(len, (totals.refusals, totals.hosts, totals.seconds))) <= 51
    assert totals.refusals.total() == sum(bar.refused for bar in totals.timeline()[0]) == 600


def test_a_huge_manifest_is_refused_by_its_limit(tmp_path):
    with open(tmp_path / "manifest.json", "wb") as manifest:
        manifest.truncate(64 << 20)
    assert evidence.verify(str(tmp_path)) == ["manifest.json is larger than the limit of 8 MiB"]
