#!/bin/sh
# Creates the virtual environment $1 with the first Python that is new enough.
set -eu
. "$(dirname "$0")/common.sh"

for python in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    # Debian ships Python without the part that puts pip into an environment.
    "$python" -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    exec "$python" -m venv "$1"
  fi
done
echo "Python 3.11 or later is needed. Install it, or name it: make PYTHON=/path/to/python" >&2
exit 1
