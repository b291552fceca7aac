import itertools
import json
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox_gateway.link.audit.reader import read_events
from sandbox_gateway.link.audit.verify import verify
from sandbox_gateway.link.audit.writer import BATCH, AuditWriter, open_log
from sandbox_policy.errors import PolicyError
from support.gateway import cli


def event(reason="because", **fields):
    return {"kind": "request", "domain": "network", "decision": "deny", "reason": reason, **fields}


def write_run(path, reason="because"):
    """Two writers in turn, as a run and its gateway are. Returns the hash that it would print."""
    fd = open_log(path)
    runner, gateway = AuditWriter(fd, "box", "digest"), AuditWriter(fd, "box", "digest")
    for writer in (runner, gateway, gateway, runner, gateway):
        writer.record(event(reason))
    closing = runner.close(gateway.close())
    os.close(fd)
    return closing


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.jsonl"


def faults_of(log, lines, **options):
    log.write_bytes(b"".join(lines))
    return verify(log, **options).faults


def test_runs_that_share_a_log_verify_and_give_one_hash_each(log):
    hashes = [write_run(log), write_run(log)]
    assert verify(log, expect=hashes)[:5] == (14, hashes, 0, [], [])
    assert log.stat().st_mode & 0o777 == 0o600


def test_every_dropped_repeated_or_swapped_line_and_every_cut_is_found(log):
    closing = write_run(log)
    lines = log.read_bytes().splitlines(keepends=True)
    for n in range(len(lines)):
        assert faults_of(log, lines[:n] + lines[n + 1 :])
        assert faults_of(log, lines[: n + 1] + lines[n:])
        assert faults_of(log, lines[:n])
    for a, b in itertools.combinations(range(len(lines)), 2):
        swapped = list(lines)
        swapped[a], swapped[b] = lines[b], lines[a]
        assert faults_of(log, swapped), (a, b)
    assert not faults_of(log, lines, expect=[closing])


def test_a_change_to_any_byte_is_found_at_its_line(log):
    write_run(log)
    lines = log.read_bytes().splitlines(keepends=True)
    for at in range(len(lines[2])):
        edited = bytearray(lines[2])
        edited[at] ^= 1
        assert faults_of(log, [*lines[:2], edited, *lines[3:]])[0].line == 3


def test_a_whole_chain_or_run_cannot_be_taken_out(log):
    first, last = write_run(log), write_run(log)
    lines = log.read_bytes().splitlines(keepends=True)
    gateway = json.loads(lines[8])["writer"].encode()
    assert faults_of(log, [line for line in lines if gateway not in line], excerpt=True)
    assert faults_of(log, lines[7:])
    assert not faults_of(log, lines[7:], excerpt=True, expect=[last])
    assert not faults_of(log, lines[:7], expect=[first])
    assert faults_of(log, lines[:7], expect=[last])


def test_hostile_text_stays_inside_its_line(log):
    text = '\n{"v":1}\x1b[2J\u2028\udc80","hash":"'
    write_run(log, text)
    assert all(line.isprintable() for line in log.read_text("ascii").split("\n"))
    assert next(read_events(log))["reason"] == text
    assert not verify(log).faults


@pytest.mark.parametrize("value", ["}\n{", "},{", "\0", [{"a": 1}, {"b": [2, 3]}], {"a": {}}])
def test_a_batch_keeps_each_events_fields_apart(log, value):
    writer = AuditWriter(open_log(log), "box", "digest", lambda: None)
    for _ in range(3):
        writer.record(event(value=value))
    writer.flush()
    assert [each["value"] for each in read_events(log)] == [value] * 3


def test_batched_records_wait_for_a_flush_or_a_full_batch(log):
    calls = []
    writer = AuditWriter(open_log(log), "box", "digest", lambda: calls.append(1))
    for _ in range(BATCH + 3):
        writer.record(event())
    assert (len(list(read_events(log))), len(calls)) == (BATCH, 2)
    assert verify(log).faults and not verify(log, live=True).faults
    writer.close()
    assert verify(log)[:4:3] == (BATCH + 4, [])


def test_writers_that_share_a_pipe_never_mix_their_lines(log):
    def write(fd):
        writer = AuditWriter(fd, "box", "digest", lambda: None)
        for _ in range(4 * BATCH):
            writer.record(event("x" * 500))
        return writer.close()

    with (
        log.open("wb") as file,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file) as cat,
    ):
        with ThreadPoolExecutor() as pool:
            hashes = list(pool.map(write, [cat.stdin.fileno()] * 3))
    assert not verify(log, expect=hashes).faults


def test_a_failed_write_loses_nothing_once_the_log_works_again(log):
    fd = os.open("/dev/full", os.O_WRONLY)
    writer = AuditWriter(fd, "box", "digest")
    writer.record(event("first"))
    assert writer.error
    os.dup2(open_log(log), fd)
    writer.close()
    assert next(read_events(log))["reason"] == "first"
    assert not verify(log).faults


def test_a_link_in_the_logs_place_is_not_followed(log, tmp_path):
    log.symlink_to(tmp_path / "target")
    with pytest.raises(OSError, match="link"):
        open_log(log)
    assert not (tmp_path / "target").exists()


@pytest.mark.parametrize(("line", "cause"), [("hello", "not an audit"), ('{"v":2}', "version 2")])
def test_the_reader_names_the_line_it_cannot_read(log, line, cause, capsys):
    write_run(log)
    log.write_text(log.read_text() + line + "\n")
    assert len(list(read_events(log))) == 7
    assert re.search(f":8: .*{cause}", capsys.readouterr().err)
    log.write_text(line + "\n")
    with pytest.raises(PolicyError, match=f":1: .*{cause}"):
        list(read_events(log))


def test_only_a_line_under_way_is_passed_over(log, capsys):
    write_run(log)
    whole = log.read_bytes()
    log.write_bytes(whole + whole[:40])
    assert len(list(read_events(log))) == 7 and not verify(log, live=True).faults
    log.write_bytes(whole.replace(b"\n", b"\r"))
    assert len(list(read_events(log))) == 7 and verify(log, live=True).faults
    for damaged in (whole.replace(b"deny", b"DENY"), b"junk"):
        log.write_bytes(damaged)
        assert verify(log, live=True).faults
        try:
            list(read_events(log))
        except PolicyError as error:
            assert ":1:" in str(error)
        else:
            assert ":1:" in capsys.readouterr().err


def test_the_command_exits_0_1_or_2(log):
    missing = cli("audit", "verify", log)
    assert missing.returncode == 2 and "Traceback" not in missing.stderr
    closing = write_run(log)
    good = cli("audit", "verify", log, "--hash", closing)
    assert good.returncode == 0 and closing in good.stdout
    log.write_text(log.read_text().replace("deny", "allow", 1))
    bad = cli("audit", "verify", log)
    assert bad.returncode == 1 and f"{log}:1: this line was edited" in bad.stdout


def test_a_copy_with_other_line_ends_verifies_and_padding_hides_no_run(log):
    first, last = write_run(log), write_run(log)
    whole = log.read_bytes()
    for copy in (b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"), whole[:-1], whole + b"\n \n"):
        assert not faults_of(log, [copy], expect=[first, last])
    assert faults_of(log, [b"\n" * len(whole), *whole.splitlines(keepends=True)[7:]])
