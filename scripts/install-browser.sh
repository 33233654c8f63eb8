#!/bin/sh
# Installs Chromium for the dashboard's tests, unless it or Chrome is on the PATH.
set -eu
. "$(dirname "$0")/common.sh"

found() { has chromium || has chromium-browser || has google-chrome; }

if found || { apt_install chromium && found; }; then
  exit
fi
if [ -n "${CI:-}" ]; then
  echo "CI needs a browser: put chromium on the PATH." >&2
  exit 1
fi
echo "Chromium cannot be had here, so the dashboard's browser tests will be skipped." >&2
