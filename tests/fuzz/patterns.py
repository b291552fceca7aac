"""The targets that read a rule's wildcards and options, and the URLs of packages."""

from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from urllib.parse import unquote

from fuzz.targets import target
from sandbox_policy import wildcards
from sandbox_policy.canonical import parse_url
from sandbox_policy.errors import PolicyError, UrlError
from sandbox_policy.packages import file_path, location, packument_path, release_at
from sandbox_policy.rules import parse_rule


def _prints_as_parsed(text):
    try:
        rule = parse_rule(text)
    except PolicyError as error:
        assert error.fix
    else:
        assert parse_rule(str(rule)) == rule


@target(
    b"tools=a,b* args=a(x.y=c%2C*),b1(z=) list=allowed -> allow",
    b"age=36h lock=a.lock, b marks=Web,x send=1.5MiB -> allow",
    b"refs=a/* ask-after=web for=1h30m send=1000001 -> allow",
    b"graphql=query for=90 -> ask",
)
def rule_options(data):
    _prints_as_parsed("POST h/a " + data.decode(errors="replace"))


@target(b"cdn-*.*.a.test:8443/**/**/*.tgz$", b"http://*.A*b.c.test./a*%2A/*/**$?q=*", b"h/**/a*b*")
def wildcard_rules(data):
    _prints_as_parsed(f"GET {data.decode(errors='replace')} -> deny")


def _matches(globs, texts, exact):
    @cache
    def matches(g, t):
        if g == len(globs):
            return t == len(texts) or not exact
        if globs[g] == "**":
            return any(matches(g + 1, later) for later in range(t, len(texts) + 1))
        glob = globs[g].replace("[", "[[]").replace("?", "[?]")
        return t < len(texts) and fnmatchcase(texts[t], glob) and matches(g + 1, t + 1)

    return matches(0, 0)


@target(b"a/**/b*c*/*/**/d\0a/x/bc/bxcd/y/d", b"**/a*a/**/a*a\0a/aa/aba", b"*.*\0a.b/c")
def wildcard_matches(data):
    """The matcher, which never goes back, agrees with one that tries everything."""
    globs, texts = (
        half.replace("\0", "").split("/")[:40]
        for half in data.decode(errors="replace").partition("\0")[::2]
    )
    parts = tuple(None if glob == "*" else glob.replace("*", wildcards.STAR) for glob in globs)
    for exact in (True, False):
        found = wildcards.matches(parts, texts, exact, wildcards.fits)
        assert found == _matches(globs, texts, exact)


@target(
    b"u:p@h/npm/@s%2fa.b/-/a.b-1.2.3-rc.1%2Bx.tgz?q#f",
    b"h/p/A_b-1!2.0.post1-1-py3-none-any.whl.metadata",
    b"h/p/a-b-1.0.tar.gz",
    b"h/crates/a-b/a-b-1.0.0+c.crate",
    b"h/api/v1/crates/a/0.1.0/download",
)
def package_urls(data):
    """A URL has one location, and a release is one that its path names."""
    with suppress(UrlError):
        place = location("https://" + data.decode(errors="replace"))
        assert location(place) == place
    with suppress(UrlError):
        path = file_path(parse_url("https://h/" + data.decode(errors="replace")).path)
        if release := release_at(path):
            assert str(release).isascii() and len(str(release).split()) == 3
            if release.kind != "python":
                assert release.name in unquote(path) and release.version in unquote(path)
            if release.kind == "npm":
                listed = unquote(packument_path(path, release))
                assert listed.endswith(f"/{release.name}")
                assert unquote(path).startswith(f"{listed}/-/")
