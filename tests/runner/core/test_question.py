import pytest

from sandbox_gateway.link.approvals import query
from support.origin import Origin
from support.sandbox import USERS, account
from support.window import CODE, Window

ENTER, LEAVE = "\x1b[?1049h", "\x1b[?1049l"


@pytest.fixture
def origin(tmp_path_factory):
    with account() as keeper, Origin(keeper.base / "origin") as origin:
        yield origin


def start(user, origin, script, option="", **options):
    network = {"rules": [f"GET {origin.url('/a')} {option} -> ask"], "private": ["127.0.0.0/8"]}
    script = f"get() {{ curl -so /dev/null -w 'got %{{http_code}}.' {origin.url()}$1; }}; {script}"
    argv = user.command("bash", "-c", script, policy={"network": network})
    return Window(user, *argv, env=origin.env, **options)


@pytest.mark.parametrize("name", USERS)
def test_one_yes_covers_parallel_requests_and_the_command_cannot_draw_or_listen(name, origin):
    script = """
        (while :; do printf noise; sleep 0.01; done) & noise=$!
        get /a/1 & one=$!; get /a/2; wait $one; get /a/3; kill $noise
        echo ready; read line; echo "read $line."
    """
    with account(name) as user, start(user, origin, script, "for=30m") as window:
        window.expect("api.example.com, within that rule, for 30m")
        code = window.expect(CODE)[1]
        assert not origin.connections
        window.type(f"\x1b[?62;4c{code}x\x7f\r")  # A late reply of the terminal's, and a slip.
        window.expect("ready")
        window.type("mine\r")
        window.expect(r"read mine\.")
        assert window.process.wait(60) == 0
    before, _, rest = window.shown.partition(ENTER)
    question, _, after = rest.partition(LEAVE)
    assert "noise" in before and "noise" not in question
    assert after.count("got 200") == 3 and ENTER not in after


def test_only_the_number_on_the_screen_is_a_yes(origin):
    with account() as user, start(user, origin, "get /a; get /a; get /a; get /a") as window:
        for wrong in ("y\r", "\r", "".join(f"{n}\r" for n in (0, *range(1000, 1040)))):
            window.expect(CODE)
            window.type(wrong)
        window.expect("got 403")
        for no in ("n\r", "\x03"):
            window.expect(CODE)
            window.type(no)
            window.expect("got 403")
        assert not origin.connections
        window.say_yes()
        window.expect("got 200")


def test_a_full_screen_program_is_asked_over_and_redraws_and_gets_no_message(origin):
    script = r"""
        trap 'printf "redrawn at %s." "$(stty size)"' WINCH
        printf '\033[?10'; sleep 0.1; printf '49h'
        get /refused; get '/a?%1b'; sleep 1; sleep 0.3; printf 'last frame'; kill -9 $$
    """
    with account() as user, start(user, origin, script) as window:
        window.expect(CODE)
        window.resize(30, 60)
        window.say_yes()  # Drawn again, with a new number.
        window.expect("got 200")
        window.expect("redrawn at 30 60")
        window.expect("sandbox-run: refused: GET")
    inside = window.shown.partition(LEAVE)[0]
    assert "last frame" in inside and "sandbox-run: refused" not in inside


def test_a_message_waits_only_while_the_terminal_is_raw(origin):
    script = "stty raw; get /no; sleep 0.5; printf cooked; read -n1; stty -raw; read line"
    with account() as user, start(user, origin, script) as window:
        window.expect("cooked")
        assert "sandbox-run: refused" not in window.shown
        window.type("x")
        window.expect("sandbox-run: refused: GET")
        window.type("\r")
        assert window.process.wait(60) == 0


def test_another_terminal_can_still_answer_and_a_pipeline_needs_one(origin):
    def approve():
        (request,) = (each for each in query("list") if each["url"] == origin.url("/a"))
        query("answer", approval=request["approval"], approve=True)

    with account() as user:
        with start(user, origin, "get /a") as window:
            window.expect(CODE)
            approve()
            window.expect("got 200")
        with start(user, origin, "get /a", stdout=-1) as window:
            window.expect("in another terminal")
            approve()
            assert window.process.communicate(timeout=60)[0] == "got 200."
