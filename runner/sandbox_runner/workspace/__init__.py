"""What a sandbox works on in place of the host's own files, and how its changes come back.

`tree` lays copies (`layers`), an `image` or a `snapshot` under the confinement of `host.files`.
An image may come from a `pull`, and its layer may be on a `disk`. A snapshot's `contents` are
`saved` as an `archive`, and `since` compares them with the image.
A copy that is not to be thrown away has a `record`, and is `kept` until it is applied or dropped.
`changes` reads a copy afterwards, for `review`, `patch` and `apply`.
A named workspace is a `checkout`, made by `cloning`, whose commits come back as a `branch`.
"""
