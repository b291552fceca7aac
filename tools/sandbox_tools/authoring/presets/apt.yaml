preset:
  about: apt-cache, and `apt-get download` from your apt sources
  note: apt cannot install here, so unpack a package with `apt-get download NAME` and `dpkg -x`
