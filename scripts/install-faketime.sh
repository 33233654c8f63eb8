#!/bin/sh
# Installs libfaketime, with which the tests give a process a wrong clock.
set -eu
. "$(dirname "$0")/common.sh"

if ls /usr/lib/*/faketime/libfaketime.so.1 >/dev/null 2>&1 || apt_install libfaketime; then
  exit
fi
if [ -n "${CI:-}" ]; then
  echo "CI needs Debian's libfaketime." >&2
  exit 1
fi
echo "libfaketime cannot be had here, so the tests with a wrong clock will be skipped." >&2
