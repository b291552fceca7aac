"""A directory that comes from an image can be renamed, as package managers expect."""

import subprocess

from support.files import filesystem, lay
from support.images import make_image

# `mv` would hide a refusal by copying.
RENAME = r"""
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <errno.h>
int main(int count, char **word) {
    int from = count > 3 ? open(word[3], O_PATH) : -1;
    int failed = count > 3 ? renameat2(from, word[1], from, word[2], RENAME_EXCHANGE)
                           : rename(word[1], word[2]);
    puts(failed ? strerrorname_np(errno) : "moved");
}
"""


def run(user, script, files, **more):
    lay(user.base / "first", files)
    (user.base / "first/bin").mkdir(exist_ok=True)
    build = ["cc", "-static", "-x", "c", "-o", user.base / "first/bin/rename", "-"]
    subprocess.run(build, input=RENAME, text=True, check=True)
    image = f"{make_image(user.base)}:v1"
    done = user.sh(script, policy=filesystem(read=[], write=[], image=image, **more))
    assert done.returncode == 0, done.stderr
    assert not user.violations()
    return done.stdout.split()


def test_directories_of_an_image_move_whole_and_guards_stay(user):
    files = {"lib/a/b/deep": "deep\n", "lib/a/gone": "", "one/1": "", "two/2": ""}
    files |= {"held/a": "", "held/sub/b": "", "held/sub/secret": "42", "held/z": ""}
    script = """
        chmod 500 /lib/a/b; touch -d 2001-01-01 /lib/a/b; rm /lib/a/gone; ln -s /lib /via
        rename ../via/a /new; ls -A /lib /new; cat /new/b/deep; stat -c '%a %.4y' /new/b
        rename data/ data2; rename data2 data; cat data/kept
        rename one two /; ls /one
        rename /missing /x; rename /one /two
        rename /held /free; find /held | sort; cat /held/sub/secret; ls -A / | grep -c sandbox-
        true"""
    assert run(user, script, files, absent=["/held/sub/secret"]) == [
        *("moved", "/lib:", "/new:", "b", "deep", "500", "2001"),
        *("moved", "moved", "kept"),
        *("moved", "2"),
        *("ENOENT", "ENOTEMPTY"),
        *("EXDEV", "/held", "/held/a", "/held/sub", "/held/sub/b", "/held/sub/secret", "/held/z"),
        "0",
    ]
