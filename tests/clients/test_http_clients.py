"""Each client gets an allowed URL and is refused another, with no flag about proxy or trust."""

import os
import subprocess

import pytest

PYTHON = {
    "requests": "import requests; print(*(requests.get(u).status_code for u in urls))",
    "httpx": "import httpx; print(*(httpx.get(u).status_code for u in urls))",
    "aiohttp": """
import aiohttp, asyncio
async def main():
    async with aiohttp.ClientSession() as session:
        print(*[(await session.get(u)).status for u in urls])
asyncio.run(main())""",
}
URLLIB = """
import ssl, sys, urllib.error, urllib.request
assert ssl.create_default_context().verify_flags & ssl.VERIFY_X509_STRICT
for url in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(url).status)
    except urllib.error.HTTPError as error:
        print(error.code)
"""
NODE = """(async () => {
  console.log(process.versions.node.split(".")[0]);
  for (const url of process.argv.slice(1)) console.log((await fetch(url)).status);
})()"""
GO = """package main
import ("fmt"; "net/http"; "os")
func main() {
    for _, url := range os.Args[1:] {
        reply, err := http.Get(url)
        if err != nil { panic(err) }
        fmt.Println(reply.StatusCode)
    }
}"""
JAVA = """import java.net.URI;
import java.net.http.*;
class Get {
    public static void main(String[] urls) throws Exception {
        for (var url : urls) {
            var request = HttpRequest.newBuilder(URI.create(url)).build();
            var body = HttpResponse.BodyHandlers.ofString();
            System.out.println(HttpClient.newHttpClient().send(request, body).statusCode());
        }
    }
}"""


def check(lab, *command, expected="200 403"):
    urls = lab.origin.url("/v1/models"), lab.origin.url("/exfil")
    lab.allow("GET", urls[0])
    assert " ".join(lab.output(*command, *urls).split()) == expected
    assert [seen.path for seen in lab.origin.seen] == ["/v1/models"]
    assert lab.refused() == [urls[1]]


@pytest.mark.parametrize(
    ("flags", "version"), [([], "2"), (["--http1.1"], "1.1"), (["--noproxy", "*"], "2")]
)
def test_curl(lab, flags, version):
    shown = ["-sS", "-o", "a", "-o", "b", "-w", "%{http_code} %{http_version} "]
    check(lab, "curl", *flags, *shown, expected=f"200 {version} 403 {version}")


def test_curl_with_no_variable_at_all(lab):
    check(lab, "env", "-i", "/usr/bin/curl", "-sS", "-o", "a", "-o", "b", "-w", "%{http_code} ")


def test_wget(lab):
    check(lab, "sh", "-c", 'for u; do wget -q "$u"; echo $?; done', "-", expected="0 8")
    assert "/v1/models" in (lab.work / "models").read_text()


@pytest.mark.parametrize("library", PYTHON)
def test_python(lab, library):
    check(lab, lab.python(), "-c", f"import sys; urls = sys.argv[1:]\n{PYTHON[library]}")


def test_python_3_13_with_its_strict_checks(lab):
    check(lab, lab.program("python313"), "-c", URLLIB)


@pytest.mark.parametrize("version", [20, 24])
def test_nodes_fetch(lab, version):
    check(lab, lab.program(f"node{version}"), "-e", NODE, expected=f"{version} 200 403")


def test_go(lab):
    (lab.work / "get.go").write_text(GO)
    # Built outside, where the compiler's cache lasts.
    env = os.environ | {"GOPROXY": "off", "GOTOOLCHAIN": "local"}
    subprocess.run([lab.program("go"), "build", "get.go"], cwd=lab.work, env=env, check=True)
    check(lab, "./get")


def test_javas_http_client(lab):
    (lab.work / "Get.java").write_text(JAVA)
    check(lab, lab.program("java"), "Get.java")
