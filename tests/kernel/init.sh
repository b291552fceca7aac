#!/bin/busybox sh
# The initramfs: mount the disk and the host's read-only shares, then start systemd.
set -e
export PATH=/bin
/bin/busybox --install -s /bin
mkdir -p /dev /new
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done
until [ -e /dev/vda ]; do sleep 0.1; done
mount -t ext4 /dev/vda /new
while read -r tag path; do
    mkdir -p "/new$path"
    mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 "$tag" "/new$path"
done < /shares
exec switch_root /new /usr/lib/systemd/systemd
