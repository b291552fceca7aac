import json
import subprocess

import pytest

from sandbox_tools.reports.events import follow
from support.authoring import COMMAND, allowed, cli, refused, write_log


@pytest.fixture
def log(tmp_path):
    events = [
        allowed("GET https://a.example.com/1", status=200),
        refused("POST https://b.example.com/2"),
        refused("GET https://probe.test/", probe=True),
        refused("", kind="syscall", domain="process", syscall="ptrace"),
    ]
    write_log(tmp_path / "log", events, "aaaa")
    return write_log(tmp_path / "log", [allowed("GET https://c.test/3")], "bbbb")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--decision deny", ["b.example.com/2", "ptrace"]),
        ("--decision deny --domain network --probes", ["b.example.com/2", "probe.test"]),
        ("--host *.EXAMPLE.com --since 1h", ["a.example.com/1", "b.example.com/2"]),
        ("--sandbox bb --kind request", ["c.test/3"]),
        ("--until 2001-01-01", []),
    ],
)
def test_filters(log, flags, expected):
    lines = cli("audit", "show", log, *flags.split()).stdout.splitlines()
    assert len(lines) == len(expected)
    assert all(words in line for words, line in zip(expected, lines, strict=True))


def test_text_from_a_sandbox_cannot_steer_the_terminal_or_forge_a_line(tmp_path):
    url = "https://a.test/\x1b]0;x\x07\r\n\u202e\x9b\ud800"
    log = write_log(tmp_path / "log", [refused(f"GET {url}", reason=url, model=url)])
    for flags in ([], ["--json"]):
        (line,) = cli("audit", "show", log, "--decision", "deny", *flags).stdout.splitlines()
        assert line.isprintable()
    assert json.loads(line)["url"] == url


def test_a_damaged_log_is_named_with_its_line(log):
    for text, status, line in ((log.read_text() + "oops\n", 0, 8), ("no log\n", 2, 1)):
        log.write_text(text)
        for command in ("audit show", "audit report", "policy suggest"):
            done = cli(*command.split(), log)
            assert (done.returncode, f"{log}:{line}:" in done.stderr) == (status, True)


def test_follow_prints_events_as_they_come(log):
    command = [COMMAND, "audit", "show", log, "--follow", "--host", "*.test"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert "c.test" in child.stdout.readline()
            write_log(log, [allowed("GET https://later.test/")])
            assert "later.test" in child.stdout.readline()
        finally:
            child.terminate()


def test_follow_waits_for_half_a_line_and_survives_rotation(log):
    line = log.read_bytes().splitlines(keepends=True)[0]
    log.write_bytes(line[:20])

    def rotate():
        log.rename(log.with_suffix(".old"))
        write_log(log, [allowed("GET https://new.test/")])

    steps = [lambda: log.write_bytes(line), rotate]
    events = follow(str(log), wait=lambda: steps.pop(0)())
    assert [next(events)["url"] for _ in "12"] == ["https://a.example.com/1", "https://new.test/"]


def test_the_reports_refusals_name_what_was_found(tmp_path):
    log = write_log(tmp_path / "log", [refused("POST https://a.test/", leaks=["/app/.env:3"])])
    cli("audit", "report", log, "-o", tmp_path / "page")
    table = (tmp_path / "page").read_text().partition('id="refusals"')[2].partition("</table>")[0]
    assert "/app/.env:3" in table
