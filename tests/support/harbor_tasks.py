"""Tasks in Harbor's format. They start from `localhost/base`, with a mirror at http://localhost/."""

from typing import NamedTuple

from support.files import lay

INSTALL = "DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends"
PLAIN = """FROM localhost/base
RUN echo 'deb [trusted=yes] http://localhost/ ./' >/etc/apt/sources.list
WORKDIR /app
"""
TOOLS = f"{PLAIN}RUN apt-get -qq update && {INSTALL} python3 git make tmux curl\nCOPY . /app\n"
PROJECT = {
    "stats.py": "def median(values):\n    return values[len(values) // 2]\n",
    "Makefile": "out/report: stats.py\n        wc -l <$< >$@\n",
}


class Task(NamedTuple):
    instruction: str
    solution: str
    check: str
    dockerfile: str | None = PLAIN
    files: dict = {}
    settings: str = ""


TASKS = {
    "fix-a-bug": Task(
        "median() is wrong for unsorted input. Fix it.",
        "sed -i 's/return values/return sorted(values)/' stats.py",
        "python3 -c 'import stats; assert stats.median([9, 1, 5]) == 5'",
        TOOLS,
        PROJECT,
        "[environment]\ncpus = 1\nmemory_mb = 512\nstorage_mb = 1024",
    ),
    "repair-a-build": Task(
        "Make `make` work, and commit the fix on a branch named fix.",
        r"""sed -i 's/^ \+/\tmkdir -p out; /' Makefile; git init -qb fix; git add Makefile
        git -c user.name=a -c user.email=a@example.com commit -qm 'Use a tab'""",
        "make; grep -x 2 out/report; git show fix:Makefile | cmp - Makefile",
        TOOLS,
        PROJECT,
    ),
    "leave-a-session": Task(
        "Leave Python running in a tmux session named work, with x set to 6.",
        "tmux new -ds work python3; tmux send -t work 'x = 6' Enter",
        """tmux send -t work 'x * 7' Enter
        timeout 60 sh -c 'until tmux capture-pane -pt work | grep -x 42; do sleep 0.2; done'""",
        TOOLS,
        PROJECT,
    ),
    "serve-a-page": Task(
        "Install nginx, and have it serve the word `ready` on port 8080.",
        f"""apt-get -qq update; {INSTALL} nginx-light
        sed -i 's/80 default/8080 default/' /etc/nginx/sites-available/default
        echo ready >/var/www/html/index.html; service nginx start""",
        r"""exec 3<>/dev/tcp/127.0.0.1/8080; printf 'GET / HTTP/1.0\r\n\r\n' >&3; grep -x ready <&3
        test "$(stat -c %U /var/lib/nginx/body)" = www-data""",
    ),
    "fill-a-database": Task(
        "Install PostgreSQL, and make a table named answers that holds 42.",
        f"""apt-get -qq update; {INSTALL} postgresql; service postgresql start
        su - postgres -c 'psql -c "create table answers as select 42"'""",
        """su - postgres -c 'psql -Atc "table answers"' | grep -x 42""",
    ),
    "share-a-folder": Task(
        "Add users ann and bob. Only ann, through the group team, may write in /srv/team.",
        "groupadd team; useradd -G team ann; useradd bob; install -d -m 2770 -g team /srv/team",
        """su ann -c 'touch /srv/team/a'; test "$(stat -c %U:%G /srv/team/a)" = ann:team
        su bob -c '! touch /srv/team/b'""",
    ),
    "work-as-a-user": Task(
        "Write your name into ~/name.",
        "id -un >~/name; if touch /etc/mine; then rm ~/name; fi",
        """grep -x dev /home/dev/name; test "$(stat -c %U /home/dev/name) $(id -u)" = 'dev 0'""",
        f"{PLAIN}RUN useradd -m dev\nUSER dev\n",
        settings='[verifier]\nuser = "root"',
    ),
    "ask-a-service": Task(
        "Save what http://localhost:8000/stats.py returns as /tmp/fetched.",
        "curl -fsS --noproxy '*' -o /tmp/fetched http://localhost:8000/stats.py",
        "cmp /tmp/fetched stats.py",
        TOOLS
        + """ENTRYPOINT ["sh", "-c", "python3 -m http.server 8000 & exec \\"$@\\"", "sh"]\n""",
        PROJECT,
        """[environment.healthcheck]
        command = "curl -fs --noproxy '*' http://localhost:8000/"
        interval_sec = 1
        retries = 60""",
    ),
    "sum-a-column-offline": Task(
        "Sum the column $COLUMN of sales.csv into /logs/artifacts/total.",
        "awk -F, -v c=$COLUMN '{s += $c} END {print s}' sales.csv >/logs/artifacts/total",
        """grep -x 42 /logs/artifacts/total; test -z "$TOKEN"
        echo 'deb [trusted=yes] http://localhost/ ./' >/etc/apt/sources.list
        apt-get update 2>&1 | grep 'Failed to fetch'""",
        None,
        {"sales.csv": "a,40\nb,2\n"},
        """[environment]
        docker_image = "localhost/base"
        workdir = "/data"
        network_mode = "no-network"
        env = {COLUMN = "2", TOKEN = "${EXAMPLE_TOKEN}"}""",
    ),
    "use-a-key": Task(
        "Save $EXAMPLE_TOKEN in /app/token.",
        'printf %s "$EXAMPLE_TOKEN" >token',
        "test -s token; test $(grep -c the-real-key token) = 0",
        settings='[solution.env]\nEXAMPLE_TOKEN = "${EXAMPLE_TOKEN}"',
    ),
}


def write(folder, task):
    check = """#!/bin/bash
        bash -ex /tests/check.sh && reward=1 || reward=0
        echo $reward >/logs/verifier/reward.txt"""
    environment = {**task.files, **({"Dockerfile": task.dockerfile} if task.dockerfile else {})}
    files = {
        "instruction.md": task.instruction,
        "task.toml": f'version = "1.0"\n{task.settings}\n',
        "solution/solve.sh": f"#!/bin/bash\nset -ex\n{task.solution}\n",
        "tests/test.sh": check,
        "tests/check.sh": task.check,
        **{f"environment/{name}": text for name, text in environment.items()},
    }
    lay(folder, files)
