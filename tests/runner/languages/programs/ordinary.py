import asyncio
import multiprocessing
import os
import secrets
import shutil
import socket
import subprocess
import uuid
from pathlib import Path


async def serve(_, writer):
    writer.write(await asyncio.to_thread(subprocess.check_output, ["echo", "child"]))
    writer.close()


async def talk():
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        reader, writer = await asyncio.open_connection(
            "localhost", server.sockets[0].getsockname()[1]
        )
        await asyncio.sleep(0.01)
        Path("first").write_bytes(await reader.read())
        writer.close()


if __name__ == "__main__":
    asyncio.run(talk())
    with multiprocessing.Pool() as pool:
        pool.apply(shutil.copy2, ("first", "file"))
    uuid.uuid1()
    secrets.token_bytes()
    socket.if_nameindex()
    print(Path("file").read_text(), end="")
    print("resolved", "true" if socket.getaddrinfo("api.example.com", 443) else "false")
    print("cpus", getattr(os, "process_cpu_count", os.cpu_count)())
