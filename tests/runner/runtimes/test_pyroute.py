"""Each of these fails when pyroute2 changes under `pyroute.py`."""

import socket
import struct
import subprocess
import sys

import pytest
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from sandbox_runner.runtimes.namespaces import pyroute


@pytest.mark.parametrize("skip", [True, False])
def test_the_whole_library_is_imported_unless_its_init_is_skipped(skip):
    script = f"""if True:
        import sys
        from sandbox_runner.runtimes.namespaces.pyroute import skip_package_init
        {skip} and skip_package_init()
        import sandbox_runner.runtimes.namespaces.network
        print("pyroute2.iproute" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{not skip}\n"


def test_a_message_class_encodes_what_the_kernel_expects():
    ours, kernel = socket.socketpair(type=socket.SOCK_DGRAM)
    with ours, kernel:
        kernel.send(bytes(16) + struct.pack("i", -1))
        with pytest.raises(PermissionError):
            pyroute.request(ours, 16, 0, pyroute.build(ifinfmsg, {"IFLA_IFNAME": "abc"}, index=7))
        expected = struct.pack("IHHII 4xi8x HH4s", 40, 16, 5, 0, 0, 7, 8, 3, b"abc")
        assert kernel.recv(100) == expected
