"""Which modules a guest's kernel must have."""

import pytest

from sandbox_runner.errors import SandboxError
from sandbox_runner.runtimes.microvm.kernel import Kernel, modules
from support.files import lay


def test_the_checksum_module_is_loaded_where_there_is_one_and_no_other_may_be_missing(tmp_path):
    kernel, wanted = Kernel("vmlinuz", str(tmp_path)), ["crc32c_generic", "ext4"]
    lay(tmp_path, {"modules.builtin": "", "modules.order": "ext4.ko\n", "ext4.ko": ""})
    assert list(modules(kernel, wanted)) == ["ext4"]
    lay(tmp_path, {"modules.order": "ext4.ko\ncrc32c_generic.ko\n", "crc32c_generic.ko": ""})
    assert list(modules(kernel, wanted)) == wanted
    with pytest.raises(SandboxError, match="no module virtio_blk"):
        modules(kernel, ["virtio_blk"])
