import shutil

import pytest
from playwright.sync_api import sync_playwright

from sandbox_tools.reports import page
from support.authoring import allowed, cli, refused, write_log
from support.origin import Origin

FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# The browser looks up no name, so it can reach nothing but the test's own server.
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS, timeout=120_000)


def show(browser, file):
    tab = browser.new_page(viewport={"width": 1000, "height": 800})
    tab.set_default_timeout(120_000)
    tab.goto(file.as_uri())
    return tab


def report(tmp_path, events):
    file = tmp_path / "report.html"
    cli("audit", "report", write_log(tmp_path / "log", events), "-o", file)
    return file


def cells(tab, table):
    rows = tab.locator(f"#{table} tbody tr").all()
    return [row.locator("td").all_text_contents() for row in rows]


def test_the_page_counts_hosts_refusals_and_tokens(browser, tmp_path):
    call = allowed("POST https://llm.test/v1/messages", domain="inference")
    events = [allowed("GET https://a.test/")] * 3 + [refused("PUT https://a.test/x", hint="H")] * 2
    events += [call, call | {"kind": "reply", "model": "m", "tokens": 1234}]
    events[-1] |= {"input_tokens": 200, "cached_tokens": 1000, "output_tokens": 34}
    events += [
        refused("GET https://p.test/", probe=True),
        refused("GET https://t.test/", violation=0),
    ]
    tab = show(browser, report(tmp_path, events))
    assert tab.locator("#totals dd").all_inner_texts() == ["4", "2", "1", "1,234", "1"]
    assert [[cell.strip() for cell in row] for row in cells(tab, "hosts")] == [
        ["a.test", "3", "2", "0"],
        ["llm.test", "1", "0", "0"],
        ["t.test", "0", "0", "1"],
    ]
    assert tab.locator("#refusals tbody code").all_inner_texts() == ["PUT https://a.test/x", "H"]
    assert tab.locator("#tokens td").all_inner_texts() == ["m", "1", "200", "1,000", "34", "1,234"]
    assert max(r.bounding_box()["height"] for r in tab.locator("rect.refused").all()) > 10


def test_the_page_opens_with_what_left_and_whether_the_chain_holds(browser, tmp_path):
    events = [
        allowed("GET https://docs.test/a", sent=47, received=2048, query=True, marked=["web"]),
        allowed("PUT https://up.test/small", sent=47, received=0),
        allowed("PUT https://up.test/big"),
        allowed("PUT https://up.test/big", kind="reply", sent=30 << 20, received=2),
        refused("GET https://b.test/"),
    ]
    tab = show(browser, report(tmp_path, events))
    assert tab.locator("h2").all_inner_texts()[:2] == ["What left", "What was found"]
    assert [[cell.strip() for cell in row] for row in cells(tab, "left")] == [
        ["up.test", "30.0 MiB", "2 B", "2", "0", "PUT https://up.test/big30.0 MiB"],
        ["docs.test", "47 B", "2.0 KiB", "1", "1", "GET https://docs.test/a47 B"],
    ]
    found = [row[2].strip() for row in cells(tab, "found")]
    assert found == ["set the mark web", "refused: no rule allows it"]
    assert "The hash chain verifies." in tab.inner_text("#chain")

    log, whole = tmp_path / "log", (tmp_path / "log").read_text()
    for text, said in (
        (whole.replace("31457280", "31457281"), "Line 4: this line was edited"),
        (whole[:-20], "The last line is torn"),
    ):
        log.write_text(text)
        made = cli("audit", "report", log).stdout
        assert said in made and "The hash chain verifies." not in made


def test_hostile_text_stays_text(browser, tmp_path):
    with Origin(tmp_path / "origin", tls=False) as origin:
        beacon = origin.url("/beacon", "127.0.0.1")
        markup = [
            "<script>document.title='taken'</script>",
            f'"><img src={beacon} onerror="document.title=1">',
            f"</code></table></title><style>@import '{beacon}';</style><iframe src={beacon}>",
            f"<a href=javascript:alert(1)>{{{{7*7}}}}</a><meta http-equiv=x content='0;{beacon}'>",
        ]
        texts = [*markup, "\u202egpj.exe\x00\ud800", "W" * 5000]
        fields = ("reason", "hint", "model", "status", "rule", "sent")
        events = [
            refused(f"GET https://a.test/{text}", **dict.fromkeys(fields, text), tokens=1)
            for text in texts
        ]
        tab = show(browser, report(tmp_path, events))
        tab.click("summary")
        shown = tab.inner_text("body")
        assert all(text in shown for text in markup) and r"\u202egpj.exe\x00" in shown
        assert tab.title() == "Audit report: log"
        assert tab.locator("body :is(script, img, iframe, a, style, meta)").count() == 0
        assert tab.evaluate("document.documentElement.scrollWidth") <= 1000
        assert origin.seen == []

        # Were the escaping to fail, the page's own content policy would still hold.
        clean = (tmp_path / "report.html").read_text()
        raw = tmp_path / "raw.html"
        raw.write_text(clean.replace("<body>", "<body>" + "".join(markup)))
        assert (show(browser, raw).title(), origin.seen) == ("Audit report: log", [])

        raw.write_text(raw.read_text().replace("Content-Security-Policy", "none"))
        assert show(browser, raw).title() != "Audit report: log"
        assert origin.seen


def test_the_page_stays_small_for_a_long_log_and_takes_an_empty_one():
    stamp = {"sandbox": "s", "time": "2030-01-01T00:00:00Z"}
    events = [refused(f"GET https://h{n}.test/", **stamp) for n in range(5000)]
    events[0]["time"], events[1]["time"] = "2020-01-01T00:00:00Z", "never"
    assert len(page.render(events, "log")) < 300_000
    assert "Nothing was refused" in page.render([], "log")
