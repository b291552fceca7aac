import pytest

RULES = [
    "GET shop.test/api/keys -> deny",
    "GET shop.test/api/run?dry=no -> deny",
    "POST shop.test/api/tools tools=read -> allow",
    "DELETE shop.test/api/cart -> ask",
    "GET,HEAD,POST,DELETE,WS shop.test/api -> allow",
    "PUT shop.test/carts/*/items -> allow",
    "GET shop.test/me$ -> allow",
    "GET shop.test/Docs -> allow",
    "GET shop.test/teams/red%2Fblue -> allow",
    "GET shop.test/pull?kind=fetch -> allow",
    "GET files.test/private -> deny",
    "GET files.test/a%2Fb -> deny",
    "GET files.test/ -> allow",
    "ANY *.cdn.test/ -> allow",
]


@pytest.mark.parametrize(
    ("request_line", "action"),
    [
        ("GET shop.test/api/", "allow"),
        ("GET shop.test/apiary", "deny"),
        ("GET shop.test/API", "deny"),
        ("GET shop.test/Docs/A", "allow"),
        ("GET shop.test/docs/a", "deny"),
        ("GET shop.test/me/", "allow"),
        ("GET shop.test/me/cards", "deny"),
        ("PUT shop.test/carts/7/items/2", "allow"),
        ("PUT shop.test/carts/7/8/items", "deny"),
        ("PUT shop.test/carts//items", "deny"),
        ("PUT shop.test/carts/7%2f8/items", "deny"),
        ("GET http://shop.test:443/api", "deny"),
        ("PATCH x.y.cdn.test/", "allow"),
        ("GET cdn.test/", "deny"),
        ("WS x.cdn.test/", "deny"),
        ("WS shop.test/api/feed", "allow"),
        ("WS shop.test/api/keys", "deny"),
        ("HEAD shop.test/api/keys", "deny"),
        ("GET shop.test/api/keystone", "allow"),
        ("GET files.test/@team%2fpackage", "allow"),
        ("GET files.test/a;v=1//b/", "deny"),
        ("GET files.test/x;v=1//b%20c%25/", "allow"),
        ("GET shop.test/teams/red%2fblue/x", "allow"),
        ("GET shop.test/teams/red/blue", "deny"),
        ("GET files.test/a/b", "deny"),
        ("GET shop.test/pull?x=1&kind=fetch&kind=%66etch", "allow"),
        ("GET shop.test/pull?kind=Fetch", "deny"),
        ("GET shop.test/pull?kind=fetch&KIND=push", "deny"),
        ("GET shop.test/pull?kind=fetch&kind[]=push", "deny"),
        ("GET shop.test/pull?kind=fetch&x=1;kind=push", "deny"),
        ("GET shop.test/pull?x=1;kind=fetch", "deny"),
        ("GET shop.test/api/run?dry=yes", "allow"),
        ("GET shop.test/api/run?dry=yes;%64ry=NO", "deny"),
        ("DELETE shop.test/api/cart", "ask"),
        ("DELETE shop.test/api/cart;x", "ask"),
        ("DELETE shop.test/api/Cart", "deny"),
        ("POST shop.test/api/TOOLS", "deny"),
    ],
)
def test_a_request_is_decided(decide, request_line, action):
    assert decide(RULES, request_line).action == action


@pytest.mark.parametrize(
    "path",
    [
        *("/PRIVATE", "/pr%C4%B1vate", "/private.", "/private%20", "/private;v=1", "//private"),
        *(
            "/private%2Fx",
            "/private%5cx",
            "/private\\x",
            "/private%3Fx",
            "/private%23",
            "/;/private",
        ),
        *("/%2570rivate", "/x/..%2fprivate", "/x/..;/private", "/x/%252e%252e/private"),
        *("//other.test/private", "/x/%EF%BC%8E%EF%BC%8E/private", "/x/..%255cprivate"),
    ],
)
def test_no_spelling_reaches_a_denied_path(decide, path):
    request = f"GET files.test{path}"
    assert decide(RULES, request).action == "deny"
    assert decide(["GET files.test/ -> allow"], request).action == "allow"


@pytest.mark.parametrize("tail", ["..;x/secret", "..%2fsecret", "%252e%252e/secret", "..\\secret"])
def test_no_spelling_leaves_an_allowed_prefix(decide, tail):
    assert decide(["GET a.test/public -> allow"], f"GET a.test/public/{tail}").action == "deny"
    assert decide(["GET a.test/public -> allow"], f"GET a.test/public/x/{tail}").action == "allow"


def test_a_path_with_endless_readings_is_refused(decide):
    assert decide(["GET a.test/ -> allow"], f"GET a.test/%{'25' * 200}41").action == "deny"
    assert decide(["GET a.test/ -> allow"], f"GET a.test/%{'25' * 3}41").action == "allow"


def test_the_readings_of_a_path_are_bounded_in_size_too(decide):
    rules, tail = ["GET a.test/ -> allow"], "/a%2fb;c//d%5ce"
    assert decide(rules, f"GET a.test/{'x' * 1000}{tail}").action == "allow"
    assert decide(rules, f"GET a.test/{'x' * 16000}/a%2fb").action == "allow"
    assert decide(rules, f"GET a.test/{'x' * 16000}{tail}").action == "deny"


@pytest.mark.parametrize("last", [[], ["ANY npm.test/ -> deny"], ["ANY npm.test/ -> ask"]])
def test_one_rule_allows_an_npm_scope(decide, last):
    rules = ["GET npm.test/@acme/secret -> deny", "GET npm.test/@acme -> allow"]
    rules += ["GET npm.test/group -> allow", "GET npm.test/users/*/face -> allow", *last]
    allowed = "@acme%2fui @acme%2Fui/1.0 %40acme%2fui @acme/ui/-/ui.tgz @acme%2fui;v=1"
    refused = "@acme%2fsecret @acme%2fSECRET @acme%2f%2fsecret @acme%2fx%2f..%2fsecret @acme2%2fui"
    refused += " @acme%2fsecret;x @acme%2f..%2fother @acme%2f%252e%252e/other @ACME%2fui"
    refused += " @acme%2f..%5cother group%2fapp users/@me%2fface"
    for paths, passes in ((allowed, True), (refused, False)):
        for path in paths.split():
            assert (decide(rules, f"GET npm.test/{path}").action == "allow") == passes, path


@pytest.mark.parametrize("denied", ["/@acme%2Fui", "/@acme/ui", "/*$", "/"])
def test_an_earlier_deny_of_any_reading_holds_within_a_scope(decide, denied):
    rules = [f"GET npm.test{denied} -> deny", "GET npm.test/@acme -> allow"]
    assert decide(rules, "GET npm.test/@acme%2fui").index == 0


def test_a_second_reading_keeps_the_body_check(decide):
    assert decide(RULES, "POST shop.test/api//tools").rule.tools == ("read",)


BACKEND = {"api": "openai", "url": "https://llm.corp.test/v1", "models": ["*"]}
WIDE = ["ANY *.corp.test/ -> allow", "ANY *.openai.com/ -> allow"]


def test_a_wildcard_opens_no_backend_or_model_host(decide):
    def ask(request):
        return decide(WIDE, request, backends=[BACKEND])

    assert ask("GET wiki.corp.test/v1/files").action == "allow"
    assert ask("POST llm.corp.test/v1/chat/completions").backend.api == "openai"
    for request in ("GET llm.corp.test/v1/files", "POST api.openai.com/v1/chat/completions"):
        assert (ask(request).action, ask(request).domain) == ("deny", "inference")


def test_a_rule_can_narrow_a_backend(decide):
    request = "GET llm.corp.test/v1/models"
    for action in ("deny", "drop", "ask"):
        assert decide([f"{request} -> {action}"], request, backends=[BACKEND]).action == action


@pytest.mark.parametrize("path", ["/chat//completions", "/Chat/completions", "/chat/completions;"])
def test_a_wide_route_carries_no_unchecked_model_call(decide, path):
    backends = [{**BACKEND, "routes": ["POST /v1"]}]
    assert decide([], "POST llm.corp.test/v1/files", backends=backends).action == "allow"
    assert decide([], f"POST llm.corp.test/v1{path}", backends=backends).action == "deny"


@pytest.mark.parametrize(("tools", "action"), [("a", "allow"), ("b", "deny")])
def test_readings_may_meet_different_rules_with_the_same_guard(decide, tools, action):
    rules = ["POST shop.test/x/y tools=a -> allow", f"POST shop.test/x tools={tools} -> allow"]
    assert decide(rules, "POST shop.test/x/y;v").action == action
