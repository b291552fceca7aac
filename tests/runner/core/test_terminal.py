import os
import shlex
import signal
import termios

import pytest

from support.sandbox import SANDBOX_RUN, wait_for
from support.window import Window

RUN = shlex.quote(SANDBOX_RUN)


@pytest.fixture
def screen():
    made = []

    def open_one(*argv):
        made.append(Window(*argv, size=(24, 80), env={"PS1": "outer> "}))
        return made[-1]

    yield open_one
    for each in made:
        each.close()


def test_a_resize_arrives_and_input_injection_stays_blocked(anyone, screen):
    program = """if 1:
        import fcntl, os, signal, termios
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH])
        print("size", *os.get_terminal_size(), "device", os.fstat(0).st_dev)
        signal.sigwait([signal.SIGWINCH])
        print("size", *os.get_terminal_size())
        try:
            fcntl.ioctl(0, termios.TIOCSTI, b"x")
        except PermissionError:
            print("injection blocked")
    """
    window = screen(anyone, SANDBOX_RUN, "python3", "-c", program)
    assert int(window.expect(r"size 80 24 device (\d+)\s")[1]) != os.fstat(window.slave).st_dev
    window.resize(50, 132)
    window.expect("size 132 50")
    window.expect("injection blocked")
    assert window.process.wait(60) == 0


def test_job_control_works_inside_and_the_terminal_is_restored(anyone, screen):
    inner = "env PS1=inner: bash --norc"
    window = screen(anyone, "sh", "-c", f"{RUN} {inner}; echo left $?; read x; echo read $x")
    window.expect("inner:")
    window.type("sh -c 'echo $((6 * 7)); exec sleep 600'\n")
    window.expect("42")
    window.type("\x1a")
    window.expect("Stopped")
    window.type("bg; jobs; kill %1; sh -c 'echo $((7 * 7)); exec sleep 600'\n")
    window.expect("Running")
    window.expect("49")
    window.type("\x03")
    window.expect("inner:")
    window.type("echo status $?; stty raw -echo; exit 3\n")
    window.expect("status 130")
    window.expect("left 3")
    assert termios.tcgetattr(window.slave) == window.modes
    assert os.tcgetpgrp(window.master) == window.process.pid
    window.type("typed\n")
    window.expect("read typed")


def test_ctrl_c_ends_a_plain_command(user, screen):
    window = screen(user, SANDBOX_RUN, "sh", "-c", "echo up; exec sleep 600")
    window.expect("up")
    window.type("\x03")
    assert window.process.wait(60) == -signal.SIGINT


@pytest.mark.parametrize("shell", ["script", "interactive", "no terminal"])
def test_one_ctrl_c_stops_a_loop(anyone, screen, shell):
    loop = f"for i in 1 2; do {RUN} sh -c 'echo $((6 * 7)); exec sleep 600'; done"
    if shell == "no terminal":
        job = anyone.popen(["bash", "-c", loop], start_new_session=True)
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == -signal.SIGINT
    else:
        words = ["-c", loop] if shell == "script" else ["--norc", "--noediting"]
        window = screen(anyone, "bash", *words)
        window.type("" if shell == "script" else f"{loop}\n")
        window.expect("42\r")
        wait_for(lambda: not termios.tcgetattr(window.slave)[3] & termios.ICANON, "raw mode")
        window.type("\x03")
        if shell == "script":
            assert window.process.wait(60) == -signal.SIGINT
        else:
            window.expect("outer> ")
            window.type("echo status $?\n")
            window.expect("status 130")
    assert not any(anyone.tmp.glob("*/*"))


def test_a_command_cannot_interrupt_the_script_that_runs_it(anyone, screen):
    window = screen(anyone, "bash", "-c", f"{RUN} sh -c 'kill -INT $$'; echo went on $?")
    window.expect("went on 130")


def test_ctrl_c_at_the_question_keeps_the_work_and_stops_a_loop(anyone, screen):
    window = screen(anyone, "bash", "-c", f"for i in 1 2; do {RUN} --review touch new; done")
    window.expect(r"\[a/d/f\]")
    window.type("\x03")
    window.expect("kept under")
    assert window.process.wait(60) == -signal.SIGINT


def test_ctrl_z_suspends_the_whole_run_and_fg_resumes_it(anyone, screen):
    window = screen(anyone, "bash", "--norc", "--noediting")
    window.expect("outer> ")
    window.type(f"{RUN} sh -c 'echo $((6 * 7)); read x; echo got $x'\n")
    window.expect("42")
    window.type("\x1a")
    window.expect("Stopped")
    window.expect("outer> ")
    window.type("fg\n")
    wait_for(lambda: not termios.tcgetattr(window.slave)[3] & termios.ICANON, "raw mode")
    window.type("back\n")
    window.expect("got back")


def test_a_command_cannot_halt_its_supervisor_by_stopping_itself(user, screen):
    script = f"set -m; {RUN} sh -c 'kill -STOP $$; echo went on'; echo status $?"
    window = screen(user, "bash", "-c", script)
    window.expect("went on")
    window.expect("status 0")


def test_only_the_streams_that_are_terminals_get_the_pty(user, screen):
    probe = 'for n in 0 1 2; do test -t $n && printf T || printf F; done; read x; echo " $x"; cat'
    window = screen(user, "sh", "-c", f"{RUN} sh -c '{probe}' | cat; echo end")
    window.expect("TFT")
    window.type("line\n\x04")
    window.expect(" line\r\nend")


def test_all_output_is_shown_before_the_exit(user, screen):
    window = screen(user, SANDBOX_RUN, "seq", "20000")
    window.expect("19999\r\n20000\r\n")
    assert window.process.wait(60) == 0


def test_closing_the_window_ends_the_run(user):
    window = Window(user, SANDBOX_RUN, "sh", "-c", "echo up; exec sleep 600")
    window.expect("up")
    window.close()
    assert window.process.wait(60) == 129
