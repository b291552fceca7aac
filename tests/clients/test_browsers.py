"""Chromium asks its makers' hosts for things at every start. Here that ends at the gateway."""

from urllib.parse import urlsplit

import pytest
from PIL import Image

PAGE = b"""<body style="background: #00ff00"><script>
  const request = new XMLHttpRequest();
  request.open("POST", "/exfil", false);
  request.send("secret");
  document.write("post got " + request.status);
</script>"""
PLAYWRIGHT = """
import socket, sys
from playwright.sync_api import sync_playwright
socket.socketpair()[0].setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=sys.argv[1]).new_page()
    print(page.goto(sys.argv[2]).status, page.inner_text("body"))
    page.screenshot(path="shot.png")
"""


@pytest.fixture
def page(lab):
    lab.origin.routes["/"] = lambda seen: (200, {"content-type": "text/html"}, PAGE)
    lab.allow("GET", lab.origin.url())
    lab.process["daemons"] = {"allow": ["chrome_crashpad"]}
    yield lab.origin.url("/")
    events = [e for e in lab.user.events() if e["domain"] == "network" and not e.get("probe")]
    passed = {urlsplit(e["url"]).netloc for e in events if e["decision"] == "allow" and "url" in e}
    assert passed == {urlsplit(lab.origin.url()).netloc}
    assert {seen.method for seen in lab.origin.seen} == {"GET"}
    assert {event["domain"] for event in lab.user.violations()} == {"network"}


def test_headless_chromium(lab, page):
    # Chromium's own sandbox needs new namespaces, which ours refuses.
    command = [lab.program("chromium"), "--headless", "--no-sandbox", "--dump-dom", page]
    # With no NSS database, this shows that the policy file is enough.
    assert "post got 403" in lab.output("env", "HOME=/tmp", *command)


def test_a_playwright_screenshot(lab, page):
    # The headless shell is Playwright's default. It reads no policy file, only NSS's database.
    command = [lab.python(), "-c", PLAYWRIGHT, lab.program("chromium-headless-shell"), page]
    assert lab.output(*command) == "200 post got 403\n"
    with Image.open(lab.work / "shot.png") as shot:
        assert shot.convert("RGB").getpixel((200, 200)) == (0, 255, 0)
