#!/bin/sh
# Installs the programs that check deploy/ into the environment $1.
set -eu
. "$(dirname "$0")/common.sh"
venv=$(cd "$1" && pwd)

# A folder for each program. They are not looked for on the PATH, where `mc` may be a file manager.
# from_conda PROGRAM PACKAGE
from_conda() { [ -x "$venv/$1/bin/$1" ] || conda_install "$venv/$1" "$2"; }

# conda-forge's Prometheus lacks promtool. Debian's is only unpacked, or it would start a service.
unpack_promtool() (
  has apt-get || exit 1
  echo "Unpacking promtool from Debian's package into $venv/promtool." >&2
  scratch=$(mktemp -d) && cd "$scratch" || exit 1
  trap 'rm -rf "$scratch"' EXIT
  mkdir -p lists/partial "$venv/promtool/bin"
  set -- -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o APT::Sandbox::User="$(id -un)"
  apt-get "$@" update || exit 1
  # It has a package of its own from Debian 13 on.
  apt-get "$@" download promtool 2>/dev/null || apt-get "$@" download prometheus || exit 1
  dpkg-deb --extract ./*.deb files && mv files/usr/bin/promtool "$venv/promtool/bin"
)

missing=""
from_conda docker-compose docker-compose || missing="$missing docker-compose"
from_conda kubectl kubernetes-client || missing="$missing kubectl"
from_conda mc minio-client || missing="$missing mc"
[ -x "$venv/promtool/bin/promtool" ] || unpack_promtool || missing="$missing promtool"
# Installing systemd is not for a test to do, except on CI's throwaway machine.
has systemd-analyze || { [ -n "${CI:-}" ] && apt_install systemd; } || missing="$missing systemd-analyze"

[ -z "$missing" ] && exit
if [ -n "${CI:-}" ]; then
  echo "CI needs$missing: put micromamba on the PATH of a Debian machine." >&2
  exit 1
fi
echo "These cannot be had here, so some tests of deploy/ will be skipped:$missing." >&2
