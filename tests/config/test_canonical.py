import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_policy.canonical import canonical_host, canonical_path, parse_url, split_authority
from sandbox_policy.errors import UrlError


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("https://Shop.Test.:443", "https://shop.test/"),
        ("wss://shop.test/%7euser/%41", "https://shop.test/~user/A"),
        ("https://shop.test/a/./b/%2E%2e/c/..", "https://shop.test/a/"),
        ("https://shop.test/../../a", "https://shop.test/a"),
        ("https://shop.test/a%2fb%2Fc//d;e", "https://shop.test/a%2fb%2Fc//d;e"),
        ("https://shop.test/é?q=%41/../#top", "https://shop.test/%C3%A9?q=%41/../"),
        ("http://[0:0::1]:81/", "http://[::1]:81/"),
        ("http://[::ffff:10.0.0.1]/", "http://10.0.0.1/"),
    ],
)
def test_a_url_has_one_form(written, canonical):
    assert str(parse_url(written)) == canonical


@pytest.mark.parametrize(
    "host",
    [
        *("2130706433", "0x7f.1", "127.1", "0177.0.0.1", "1.2.3.4.5", "1.2.3.256", "a.0x"),
        *("", ".", "a..b", "a.test..", "a b", "a/b", "bücher.test", "a" * 64, "a.test\n"),
        *("fe80::1%eth0", "[1.2.3.4]", "[::1", "::g"),
    ],
)
def test_a_host_that_resolvers_disagree_on_is_refused(host):
    with pytest.raises(UrlError):
        canonical_host(host)


@pytest.mark.parametrize("text", ["a:0", "a:65536", "a:", "a:+1", "a:١", "u@a", "::1", "a:1:2"])
def test_a_bad_authority_is_refused(text):
    with pytest.raises(UrlError):
        split_authority(text, 443)


@pytest.mark.parametrize("path", ["a", "/%", "/%%32%65", "/%u002e", "/a%00", "/a b", "/a\n", "/#"])
def test_a_path_with_no_safe_form_is_refused(path):
    with pytest.raises(UrlError):
        canonical_path(path)


PIECES = ["/", "/", ".", "..", "%2e", "%2E", "%25", "%32", "%65", "%2f", "a", ";", "\\", "\xe9"]


@given(st.lists(st.sampled_from(PIECES), max_size=12))
def test_canonicalising_twice_equals_once(pieces):
    once = canonical_path("/" + "".join(pieces))
    assert canonical_path(once) == once
    assert not {".", ".."} & set(once.split("/"))
