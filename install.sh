#!/usr/bin/env bash
# Install sandbox-gateway from this checkout on Debian or Ubuntu, then show it at work.
set -euo pipefail

usage="usage: install.sh [--prefix DIR] [--no-demo] [--no-compile] [--dev [--extras LIST]]
  --prefix DIR  the virtual environment to make; the commands are then in DIR/bin
  --no-demo     only install
  --no-compile  leave the gateway interpreted: a quicker install, and more CPU for each request
  --dev         install in editable form, uncompiled, with what the tests and benchmarks import
  --extras LIST with --dev, only these extras"
source=$(dirname "$(readlink -f "$0")")
prefix="" demo=true compile=true dev=false extras=dev,bench,inspect,leaks,openai-agents,otlp,valkey
while (($#)); do
  case $1 in
  --prefix) prefix=$(realpath -m "${2:?$usage}") && shift ;;
  --no-demo) demo=false ;;
  --no-compile) compile=false ;;
  --dev) dev=true ;;
  --extras) extras=${2:?$usage} && shift ;;
  -h | --help) echo "$usage" && exit 0 ;;
  *) echo "$usage" >&2 && exit 2 ;;
  esac
  shift
done
venv=${prefix:-${XDG_DATA_HOME:-$HOME/.local/share}/sandbox-gateway/venv}

# shellcheck source=.ci/system.sh
. "$source/.ci/system.sh"

# python-prctl builds from source, against libcap.
apt_install ca-certificates curl gcc libc6-dev libcap-dev libseccomp2 python3
python=python3
/usr/bin/python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' || python=python3.11
apt_install "$python-dev" "$python-venv"

"/usr/bin/$python" -m venv "$venv"
if $dev; then
  # For this many packages, pip takes five times as long. uv does not read pip's settings.
  "$venv/bin/pip" install --quiet uv
  index=${PIP_INDEX_URL:-$("$venv/bin/pip" config get global.index-url 2>/dev/null || true)}
  [ -z "$index" ] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
  "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --system-certs --link-mode copy \
    --compile-bytecode --editable "${source}[$extras]"
else
  HATCH_BUILD_HOOK_ENABLE_CUSTOM=$compile "$venv/bin/pip" install --quiet --use-pep517 "${source}[leaks]"
fi

if [ "$(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2>/dev/null)" = 1 ]; then
  echo "Letting this installation's keeper, and no other program, make user namespaces."
  "$venv/bin/python" -I -m sandbox_runner.run.diagnosis.apparmor | sed 's/^sudo //' | as_root sh -e
  # An earlier release gave that right to sandbox-run itself.
  if grep -qsF "\"$(realpath "$venv/bin/sandbox-run")\"" /etc/apparmor.d/sandbox-run; then
    as_root apparmor_parser -R /etc/apparmor.d/sandbox-run || true
    as_root rm /etc/apparmor.d/sandbox-run
  fi
fi

if [ -z "$prefix" ]; then
  mkdir -p "$HOME/.local/bin"
  ln -sf "$venv/bin/sandbox-run" "$venv/bin/sandbox-gateway" "$HOME/.local/bin/"
  [[ ":$PATH:" == *":$HOME/.local/bin:"* ]] || echo "Add $HOME/.local/bin to your PATH."
fi
echo "Installed in $venv."
if $demo; then
  "$venv/bin/python" -I "$source/config/examples/demo.py"
fi
