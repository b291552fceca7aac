"""False alarms on a GiB of the source and packages that are installed here. Run it with `-s`."""

import os
import random
import string
import sys
from collections import Counter

import pytest

from sandbox_gateway.inspect.leaks.finder import Shapes, Values
from sandbox_gateway.inspect.leaks.search import Search
from sandbox_gateway.inspect.leaks.unpack import Unpacker
from sandbox_runner.host.leaks.shapes import shapes

GIB = 1 << 30
TREES = (f"{sys.prefix}/lib", "/usr/include", "/usr/share", "/usr/local", "/usr/lib")


def files():
    for tree in TREES:
        for folder, inner, names in os.walk(tree):
            inner.sort()
            for path in (os.path.join(folder, name) for name in sorted(names)):
                if os.path.isfile(path) and not os.path.islink(path) and os.access(path, os.R_OK):
                    yield path


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_no_value_is_found_in_ordinary_files_and_few_shapes():
    dice, signs = random.Random(2), string.ascii_letters + string.digits + "+/-_"
    values = [("value", "".join(dice.choices(signs, k=8 + n % 56)).encode()) for n in range(200)]
    finders = [Values(values), Shapes(shapes(None))]
    size, count, alarms = 0, 0, {}
    for path in files():
        with open(path, "rb") as file:
            data = file.read(GIB - size)
        if names := set(Search(finders, Unpacker()).feed(data)) - {""}:
            alarms[path] = names
        size, count = size + len(data), count + 1
        if size == GIB:
            break
    kinds = Counter(name for names in alarms.values() for name in names)
    print(f"{len(alarms)} of {count} files", kinds, *alarms.items(), sep="\n")
    assert size == GIB and "value" not in kinds and len(alarms) < count / 500
    assert "value" in Search(finders, Unpacker()).feed(data + values[0][1])
