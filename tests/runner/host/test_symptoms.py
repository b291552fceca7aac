"""A failure that the policy caused without a refusal gets a hint, if the command complains."""

from sandbox_runner.cli.refused.symptoms import Symptoms
from support.authoring import sealed

LISTEN = "import socket; socket.create_server(('', 8000))"


def test_a_server_on_the_port_of_a_localhost_rule_is_told_why(user):
    def listen(port):
        rules = [f"GET http://localhost:{port}/ -> allow"]
        return user.run("python3", "-c", LISTEN, policy={"network": {"rules": rules}})

    done = listen(8000)
    assert done.returncode == 1 and "the policy leads localhost:8000 to the host" in done.stderr
    done = listen(8001)
    assert done.returncode == 0 and "leads" not in done.stderr


def test_a_missing_release_is_put_down_to_age_once_and_only_under_it():
    said = b"ERROR: No matching distribution found for demo==2.0\n"
    aged = Symptoms(sealed("GET a.test/simple age=7d -> allow"))
    assert not list(aged.hints(b"Successfully installed demo-1.0\n"))
    (hint,) = aged.hints(said)
    assert "age=" in hint and not list(aged.hints(said))
    assert not list(Symptoms(sealed("GET a.test/simple -> allow")).hints(said))
