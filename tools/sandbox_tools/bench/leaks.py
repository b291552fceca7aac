"""What `network.leaks` adds to a small request, and how fast it reads a body, in CPU time."""

import asyncio
import contextlib
import gzip
import random
import string
import sysconfig
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import uvloop

from sandbox_policy.extras import how_to_install
from sandbox_policy.sealed import MIB
from sandbox_tools.bench.figures import Figures
from sandbox_tools.bench.load import keep_asking
from sandbox_tools.bench.proxies import Meter
from sandbox_tools.bench.servers import SMALL, Servers

WITHOUT, WITH = "without `leaks`", "with 50 values and all shapes"
SOURCE, SPEED = "source code", "MiB per CPU second"
_VALUES, _CLIENTS, _TURNS = 50, 32, 12
_SAMPLE = 8 * MIB
_PIECE = 256 << 10


def measure_leaks(figures: Figures, rounds: int, seconds: float) -> None:
    if not (find_spec("hyperscan") and find_spec("kingfisher_sdk")):
        figures.skipped["leaks"] = how_to_install("leaks")
        return
    dice = random.Random(0)
    signs = string.ascii_letters + string.digits + "+/"
    values = ["".join(dice.choices(signs, k=dice.randrange(16, 64))) for _ in range(_VALUES)]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        _scan(figures, rounds, values)
        (folder / "canaries").write_text("\n".join(values))
        servers = Servers(stack, folder)
        try:
            servers.origin()
        except FileNotFoundError as error:
            figures.skipped["a request with `leaks`"] = f"the origin is nginx, and {error}"
            return
        key = f"leaks: {{find: [patterns], canaries: [{{file: {folder}/canaries}}]}}"
        meters = [
            Meter(WITHOUT, servers.gateway("without", [])),
            Meter(WITH, servers.gateway("with", [], key)),
        ]
        uvloop.run(_compare(figures, meters, values[0], rounds, seconds))


async def _compare(
    figures: Figures, meters: list[Meter], value: str, rounds: int, seconds: float
) -> None:
    for meter, status in zip(meters, (200, 403), strict=True):  # Or it is not looking.
        async with meter.clients(1, f"{SMALL}?{value}", status):
            await asyncio.sleep(0)
    async with contextlib.AsyncExitStack() as stack:
        pools = [await stack.enter_async_context(meter.clients(_CLIENTS)) for meter in meters]
        for _ in range(rounds):
            for _ in range(_TURNS):
                for meter, pool in zip(meters, pools, strict=True):
                    await meter.measure(partial(keep_asking, pool), SMALL, seconds / _TURNS, True)
            for meter in meters:
                figures.add("leaks", meter.name, meter.rates("requests/s", "request"))


def _scan(figures: Figures, rounds: int, values: list[str]) -> None:
    from sandbox_gateway.inspect.leaks.finder import Shapes, Values  # noqa: PLC0415
    from sandbox_gateway.inspect.leaks.search import Search  # noqa: PLC0415
    from sandbox_gateway.inspect.leaks.unpack import Unpacker  # noqa: PLC0415
    from sandbox_runner.host.leaks.shapes import shapes  # noqa: PLC0415

    finders = [
        Values([("value", value.encode()) for value in values]),
        Shapes([(name, shape) for name, shape in shapes(None)]),
    ]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-r]*/*.py"))
    source = b"".join(path.read_bytes() for path in files)[:_SAMPLE]
    noise = random.Random(0).randbytes(_SAMPLE)
    samples = {
        SOURCE: (source, len(source)),
        "random bytes": (noise, len(noise)),
        "source code in gzip, as inflated": (gzip.compress(source, 6), len(source)),
    }
    for _ in range(rounds):
        for name, (data, size) in samples.items():
            search, start = Search(finders, Unpacker()), time.process_time()
            for at in range(0, len(data), _PIECE):
                list(search.feed(data[at : at + _PIECE]))
            figures.add("scan", name, {SPEED: size / MIB / (time.process_time() - start)})
