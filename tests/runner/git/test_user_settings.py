"""The user's own settings shape a commit inside too, or the start says that they do not."""

from support.files import SECRET, filesystem, git, lay, repository

LFS = '[filter "lfs"]\nclean = git-lfs clean -- %f\nsmudge = git-lfs smudge -- %f\n'


def test_ignores_attributes_line_ends_and_lfs_are_carried_in(user):
    repository(user, {".gitattributes": "*.bin filter=lfs\n"})
    settings = f"[core]\nautocrlf = input\nexcludesFile = ~/ignored\n{LFS}"
    attributes = {".config/git/attributes": "kept -text\n"}
    lay(user.home, {".gitconfig": settings, "ignored": "*.log\n", **attributes})
    script = r"echo > a.log; echo raw > a.bin; printf 'x\r\n' | tee dos > kept; git add -A"
    done = user.sh(script)
    assert done.returncode == 0, done.stderr
    assert git(user, "ls-files").split() == [".gitattributes", "a.bin", "dos", "kept"]
    assert git(user, "show", ":a.bin").startswith("version https://git-lfs")
    assert [git(user, "cat-file", "-s", name) for name in (":dos", ":kept")] == ["2\n", "3\n"]


def test_git_stops_at_a_filter_that_cannot_run_and_the_start_names_what_is_left_out(anyone):
    repository(anyone, {".gitattributes": "a filter=missing\nb filter=keyed\n"})
    settings = f"""
        [filter "missing"]\nclean = no-such-program
        [filter "keyed"]\nclean = cat - --token {SECRET}
        [commit]\ngpgSign = true
        [core]\nhooksPath = ~/hooks
        [alias]\nup = push https://{SECRET}@git.example.com
    """
    lay(anyone.home, {".gitconfig": settings})
    done = anyone.sh("echo | tee a b > c; git add a; git add b; git add c; cat /etc/gitconfig*")
    assert git(anyone, "ls-files").split() == [".gitattributes", "c"]
    for key in ("filter.keyed.clean", "commit.gpgsign", "core.hooksPath"):
        assert f"your git setting {key}" in done.stderr
    assert SECRET not in done.stdout + done.stderr


def test_what_a_sandbox_could_write_does_not_choose_the_file_that_is_carried_in(anyone):
    repository(anyone, {"more": "[core]\nattributesFile = ~/secret\n"})
    (anyone.work / "ignore").symlink_to(anyone.home / "secret")
    settings = f"[core]\nexcludesFile = {anyone.work}/ignore\n[include]\npath = {anyone.work}/more"
    lay(anyone.home, {".gitconfig": settings, "secret": SECRET})
    done = anyone.sh("cat /etc/gitconfig*")
    assert SECRET not in done.stdout
    assert done.stderr.count("does not apply inside") == 2
    lay(anyone.home, {".gitconfig": "[core]\nexcludesFile = ~/secret\n"})
    assert SECRET in anyone.sh("cat /etc/gitconfig*").stdout


def test_a_clean_tree_is_clean_whoever_starts_the_run(user):
    repository(user, {"code": "x"})
    user.host("sh", "-c", "touch -d '1 hour ago' code; git update-index --refresh")
    script = "git diff-index --quiet HEAD && echo y > code && ! git diff-index --quiet HEAD"
    argv = user.command("sh", "-c", script, policy=filesystem())
    assert (
        user.host("sh", "-c", 'git update-index --refresh; exec "$@"', "-", *argv).returncode == 0
    )
