"""`age=` and `lock=` in a real gateway, in front of stand-in registries."""

import hashlib
import http.client
import json

import pytest

from support.gateway import Gateway, policy, until
from support.registries import DatedRegistries, ago

JSON = {"accept": DatedRegistries.SIMPLE}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with DatedRegistries(tmp_path_factory.mktemp("registries")) as site:
        yield site


@pytest.fixture(scope="module")
def aged(site, tmp_path_factory):
    places = f"{site.index}/simple", f"{site.index}/pypi", site.store, site.npm
    rules = [f"GET,HEAD {place} age=7d -> allow" for place in places]
    rules.append(f"GET {site.index}/open -> allow")
    with Gateway(tmp_path_factory.mktemp("aged"), policy(rules), env=site.origin.env) as gateway:
        yield gateway


def get(gateway, url, **headers):
    return gateway.request("GET", url, headers=headers)


def reached(site, url):
    return any(url.endswith(seen.path) for seen in site.origin.seen)


def test_a_direct_download_is_dated_by_one_request_to_the_index(site, aged):
    old, young = site.add_wheel("one_a", "1.0", 8), site.add_wheel("one_a", "2.0", 6)
    late, undated = site.add_wheel("one_a", "1.0", 1, "py2"), site.add_wheel("one_a", "0.9", None)
    assert [get(aged, url).status for url in (old, f"{old}.metadata")] == [200, 200]
    for url in young, f"{young}.metadata", late:
        reply = get(aged, url)
        assert reply.status == 403 and b"under 7d ago" in reply.body
    assert [seen.path for seen in site.origin.seen].count("/simple/one-a/") == 1
    [own] = until(lambda: aged.events(url=f"{site.index}/simple/one-a/"))
    assert own["reason"] == "the gateway read this index, to date a download"
    for url in undated, old.replace("/packages/", "/other/"):
        assert b"no date" in get(aged, url).body
    assert get(aged, f"{old}?file=2").status == 403
    assert not any(reached(site, url) for url in (young, late, undated))


@pytest.mark.parametrize("name", ["two", "@scope/two"])
def test_an_npm_download_is_dated_by_its_packument(site, aged, name):
    urls = [site.add_tarball(name, f"{n}.0.0", days) for n, days in enumerate((8, 6, None))]
    assert [get(aged, url).status for url in urls] == [200, 403, 403]
    respelt = urls[1].replace("@scope/", "@scope%2F")
    assert b"under 7d ago" in get(aged, respelt).body


def test_a_spelling_that_is_not_known_as_a_download_delivers_nothing(site, aged):
    young = site.add_tarball("three", "1.0.0", 1)
    for url in young.replace("/-/", "/-%2F"), young.replace("/-/", "%2F-/"):
        reply = get(aged, url)
        assert reply.status == 403 and b"neither a wheel" in reply.body
        assert reached(site, url)  # And the registry did answer with the file.


def test_a_page_that_the_sandbox_chose_gives_no_date(site, aged):
    young = site.add_wheel("four", "1.0", 1)
    [file] = site.pages["/simple/four/"]["files"]
    site.pages["/simple/lies/"] = {"files": [file | {"upload-time": ago(100)}]}
    assert young.encode() in get(aged, f"{site.index}/simple/lies/", **JSON).body
    assert b"under 7d ago" in get(aged, young).body


def test_an_index_hides_young_files_and_no_cache_keeps_it(site, aged):
    old, young = site.add_wheel("five", "1.0", 8), site.add_wheel("five", "2.0", 6)
    site.pages["/simple/five/"]["files"][0] |= {"requires-python": ">=3", "yanked": '"<'}
    url = f"{site.index}/simple/five/"
    reply = get(aged, url, **JSON, **{"if-none-match": '"one"', "accept-encoding": "gzip"})
    page = json.loads(reply.body)
    assert ([file["url"] for file in page["files"]], page["versions"]) == ([old], ["1.0"])
    assert (reply.headers["etag"], reply.headers["cache-control"]) == (None, "no-store")
    [event] = until(lambda: [e for e in aged.events(url=url) if "altered" in e])
    assert event["altered"] == ["hid what is under 7d old: five-2.0-py3-none-any.whl"]
    html = get(aged, url, accept="text/html").body.decode()
    assert f'href="{old}#sha256=' in html and young not in html
    assert 'data-requires-python="&gt;=3" data-yanked="&quot;&lt;"' in html


def test_tags_move_off_hidden_versions(site, aged):
    for version, days, tag in [
        ("1.9.0", 30, "latest"),
        ("1.10.0", 20, "latest"),
        ("1.11.0-rc.1", 10, "rc"),
        ("3.0.0", 10, "future"),
        ("2.0.0", 1, "latest"),
        ("2.1.0-beta", 1, "next"),
    ]:
        site.add_tarball("six", version, days, tag)
    reply = get(aged, f"{site.npm}/six", accept="application/vnd.npm.install-v1+json")
    page = json.loads(reply.body)
    assert page["dist-tags"] == {"latest": "1.10.0", "rc": "1.11.0-rc.1", "future": "3.0.0"}
    assert list(page["versions"]) == list(page["time"]) == "1.9.0 1.10.0 1.11.0-rc.1 3.0.0".split()


def test_the_json_api_hides_them_too(site, aged):
    old, young = ([{"filename": f"f{d}", "upload_time_iso_8601": ago(d)}] for d in (8, 6))
    site.pages["/pypi/a/json"] = {"info": {}, "urls": young, "releases": {"1": old, "2": young}}
    page = json.loads(get(aged, f"{site.index}/pypi/a/json").body)
    assert page == {"info": {}, "urls": [], "releases": {"1": old}}


def test_an_index_with_no_dates_is_refused_by_name(site, aged):
    url = site.add_wheel("seven", "1.0", None)
    assert b"no upload-time" in get(aged, f"{site.index}/simple/seven/", **JSON).body
    assert b"no upload-time" in get(aged, url).body
    assert get(aged, f"{site.npm}/missing").status == 404


@pytest.mark.parametrize("megabytes", [2, pytest.param(60, marks=pytest.mark.long)])
def test_a_large_index_passes(site, aged, megabytes):
    name = f"large{megabytes}"
    site.add_tarball(name, "9.0.0", 1)
    page, filler = site.pages[f"/{name}"], {f"dependency-{n}": "^1.0.0" for n in range(180)}
    for n in range(megabytes * 200):
        page["versions"][f"1.{n}.0"], page["time"][f"1.{n}.0"] = {"needs": filler}, ago(30)
    for _ in range(3):  # Each gives its memory back.
        assert len(json.loads(get(aged, f"{site.npm}/{name}").body)["versions"]) == megabytes * 200


def test_an_index_is_bounded_and_is_asked_only_if_the_policy_allows(site, tmp_path):
    old = site.add_wheel("eight", "1.0", 8)
    site.pages["/bomb"] = {"versions": {}, "readme": " " * (1 << 20)}
    rules = [f"GET {site.index}/simple/eight -> deny"]
    rules += [f"GET {at} age=7d -> allow" for at in (f"{site.index}/simple", site.store, site.npm)]
    text = policy(rules, network={"limits": {"body": "64KiB"}})
    with Gateway(tmp_path, text, env=site.origin.env) as gateway:
        assert b"inflates past" in get(gateway, f"{site.npm}/bomb").body
        assert b"no rule with `age=` allows it" in get(gateway, old).body
    assert not reached(site, "/simple/eight/") and not gateway.events(violation=True)


def test_the_gateways_own_request_is_charged_and_an_index_is_scrubbed(site, tmp_path):
    first, second = (site.add_tarball(name, "1.0.0", 8) for name in ("keyed", "keyed-too"))
    site.pages["/keyed"]["readme"] = "a-real-secret-key"
    credentials = [{"env": "TOKEN", "for": [site.npm]}]
    rules = [f"GET {site.npm}/keyed-too$ age=7d send=9 -> allow", f"GET {site.npm} age=7d -> allow"]
    env = site.origin.env | {"TOKEN": "a-real-secret-key"}
    with Gateway(tmp_path, policy(rules, network={"credentials": credentials}), env=env) as gateway:
        assert get(gateway, first).status == 200
        page = json.loads(get(gateway, f"{site.npm}/keyed").body)
        assert page["versions"] and "real-secret" not in page["readme"]
        assert b"send=" in get(gateway, second).body and not reached(site, "/keyed-too")


def test_a_lock_allows_its_files_as_they_were_and_verifies_them(site, tmp_path):
    good, changed, other = (site.add_wheel("nine", f"{n}.0", 1) for n in (1, 2, 3))
    paths = [url.removeprefix(site.store) for url in (good, changed)]
    site.files["/crates/my-crate/1.0.0+a/download"] = site.files["/my-crate-1.0.0+a.crate"] = b"c"
    hashes = [hashlib.sha256(site.files[path]).hexdigest() for path in paths]
    lock = tmp_path / "requirements.txt"
    lock.write_text(f"Nine==1 --hash=sha256:{hashes[0]}\nnine==2.0 --hash=sha256:{hashes[1]}\n")
    (tmp_path / "Cargo.lock").write_text(
        'version = 4\n[[package]]\nname = "my-crate"\nversion = "1.0.0+a"\n'
        f'source = "sparse+{site.index}/"\nchecksum = "{hashlib.sha256(b"c").hexdigest()}"\n'
    )
    site.files[paths[1]] += b"more"
    rules = [f"GET,HEAD {site.store} lock=requirements.txt,Cargo.lock -> allow"]
    with Gateway(tmp_path, policy(rules), env=site.origin.env) as gateway:
        lock.write_text(f"nine==3.0 --hash=sha256:{hashes[0]}\n")
        assert get(gateway, good, range="bytes=0-9").body == site.files[paths[0]]
        assert gateway.request("HEAD", good).status == 200
        assert get(gateway, f"{good}.metadata").status == 200
        for path in "/crates/my-crate/1.0.0%2Ba/download", "/my-crate-1.0.0+a.crate":
            assert get(gateway, site.store + path).body == b"c"
        assert get(gateway, f"{other};/{good.rpartition('/')[2]}.metadata").status == 403
        for url in other, f"{site.store}/crates/my-crate/1.0.1/download", f"{site.store}/simple/":
            assert b"not a file that Cargo.lock or requirements.txt" in get(gateway, url).body
            assert not reached(site, url)
        try:
            assert get(gateway, changed).status == 403
        except (http.client.IncompleteRead, ConnectionError) as error:  # Its head came first.
            assert not getattr(error, "partial", b"")
    assert gateway.events(url=changed, reason="the file does not have the hash in the lock file")
