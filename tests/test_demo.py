import sys

from support.sandbox import CHECKOUT, account


def test_the_installer_s_demo_shows_an_allowed_and_a_refused_request():
    with account("unprivileged") as user:
        done = user.host(sys.executable, "-I", CHECKOUT / "config/examples/demo.py")
    assert done.returncode == 0, done.stderr
    assert '{"models": []}' in done.stdout and "refused POST" in done.stdout
    assert done.stdout.endswith("The server saw: GET /v1/models\n")
