"""h2spec, the conformance suite, as a client of the gateway."""

import shutil
import socket
import subprocess
from xml.etree import ElementTree

import pytest

from support.nginx import nginx

# libnghttp2 ends the connection where h2spec wants only the stream reset. RFC 9113 5.4.1 lets it.
KNOWN = {
    "Sends multiple WINDOW_UPDATE frames increasing the flow control window to above 2^31-1"
    " on a stream"
}


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("h2spec"), reason="h2spec is not on PATH")
def test_h2spec_passes(rig, upstreams, tmp_path):
    certificate, key = upstreams.certificate("localhost")
    (tmp_path / "page").write_text("a body of some length")
    server = f"""
        ssl_certificate {certificate}; ssl_certificate_key {key}; root {tmp_path};
        error_page 405 =200 /page;"""
    with nginx(tmp_path, server, "ssl http2") as origin:
        # h2spec sends no CONNECT, so it dials the gateway as a sandbox dials its own loopback.
        (tmp_path / "names").write_text("127.0.0.1 localhost\n")
        names = {"SANDBOX_GATEWAY_HOSTS": str(tmp_path / "names")}
        gateway = rig(f"ANY https://localhost:{origin} -> allow", env=names)
        listener = socket.create_server(("::1", origin), family=socket.AF_INET6)
        gateway.call(gateway.session.listeners.add, listener, "loopback")
        report = tmp_path / "report.xml"
        place = ["--host=[::1]", f"--port={origin}", "--path=/page"]
        subprocess.run(["h2spec", *place, "--tls", "--insecure", "--strict", "-j", report])
    cases = list(ElementTree.parse(report).iter("testcase"))
    assert len(cases) == 147
    assert {case.get("classname") for case in cases if len(case)} <= KNOWN
    assert any(event.get("status") == 200 for event in gateway.events)
