#!/bin/sh
# Unpacks Debian's PgBouncer for the tests into the environment $1. Installing it would start a service.
set -eu
. "$(dirname "$0")/common.sh"
venv=$(cd "$1" && pwd)

unpack() (
  # apt knows what a package depends on only once it has its lists.
  apt_install libc6 --no-upgrade &&
    apt_install $(apt-cache depends pgbouncer | sed -n 's/^ *Depends: \(lib.*\)/\1/p') --no-upgrade &&
    mkdir -p "$venv/pgbouncer" && cd "$venv/pgbouncer" &&
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" pgbouncer &&
    dpkg --extract pgbouncer_*.deb . && rm pgbouncer_*.deb
)

if has pgbouncer || [ -x "$venv/pgbouncer/usr/sbin/pgbouncer" ] || unpack; then
  exit
fi
if [ -n "${CI:-}" ]; then
  echo "CI needs PgBouncer: put it on the PATH." >&2
  exit 1
fi
echo "PgBouncer cannot be had here, so the tests behind a pooler will be skipped." >&2
