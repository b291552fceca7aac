"""systemctl.py FOLDER VERB ...: a stand-in that starts the unit's command as systemd would.

It gives it the unit's user, groups, folders and variables, and none of its hardening. Its pid goes
in FOLDER, and the variables in FOLDER/env are added.
"""

import configparser
import json
import os
import pwd
import shlex
import subprocess
import sys
from pathlib import Path

folder, verb = Path(sys.argv[1]), sys.argv[2]
unit = configparser.ConfigParser(interpolation=None)
unit.read_string(
    Path(f"/etc/systemd/system/{sys.argv[-1]}.service").read_text().replace("\\\n", "")
)
service = unit["Service"]
if verb == "reload":
    command = service["ExecReload"].replace("$MAINPID", (folder / "pid").read_text())
    sys.exit(subprocess.call(shlex.split(command)))

user = pwd.getpwnam(service["User"])
for kind, top in {"Runtime": "/run", "State": "/var/lib", "Logs": "/var/log"}.items():
    path = Path(top, service[f"{kind}Directory"])
    path.mkdir(int(service.get(f"{kind}DirectoryMode", "755"), 8))
    os.chown(path, user.pw_uid, user.pw_gid)
lines = Path(service["EnvironmentFile"].lstrip("-")).read_text().splitlines()
env = dict(line.split("=", 1) for line in lines if not line.startswith("#"))
gateway = subprocess.Popen(
    shlex.split(service["ExecStart"]),
    env=env | json.loads((folder / "env").read_text()) | {"HOME": user.pw_dir},
    cwd="/",
    user=user.pw_uid,
    group=user.pw_gid,
    extra_groups=service["SupplementaryGroups"].split(),
    umask=int(service["UMask"], 8),
    stdout=subprocess.PIPE,
    stderr=os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT),
)
if not gateway.stdout.readline():
    sys.exit((folder / "stderr").read_text())
(folder / "pid").write_text(str(gateway.pid))
