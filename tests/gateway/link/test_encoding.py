"""The writer's own encoding of an event is the standard library's."""

import json
import os
import random
from pathlib import Path

from sandbox_gateway.link.audit.writer import AuditWriter

VALUES = [0, 1, True, False, None, 1.0, 2**70, "", "1", '"\\\n\x1b', "é\ud800", [1], [{"a": 1}], {}]


def test_each_event_is_written_as_json_would_write_it(tmp_path):
    dice, fd = random.Random(1), os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT)
    events = [
        {name: dice.choice([*VALUES, Path("a")]) for name in dice.sample(["a", "b", 'c"'], 2)}
        for _ in range(1000)
    ]
    writer = AuditWriter(fd, "s", "p", lambda: None)
    for event in events:
        writer.record(event)
    writer.flush()
    os.close(fd)
    for event, line in zip(events, (tmp_path / "log").read_text().splitlines(), strict=True):
        fields = json.dumps(event, separators=(",", ":"), default=str)[1:-1]
        assert f'"policy":"p",{fields},"writer":' in line
