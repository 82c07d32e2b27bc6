#!/usr/bin/env bash
# Runs Windows' Python under Wine, with no network: under_wine.sh FOLDER ARGUMENTS...
# `make test-windows` fills the folder.
set -euo pipefail
folder=$(realpath "$1")
shift

export WINEPREFIX=$folder/wine WINEDEBUG=-all PYTHONPATH=Z:$PWD/src ORT_DISABLE_TELEMETRY=1
# No installers, menu entries or debugger. NumPy needs functions that Wine's own C library lacks.
export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b"

# Wine's Python cannot use every kind of standard stream, but can use pipes.
true | unshare --map-current-user --net bash -c '
  trap "wineserver --kill" EXIT
  [ -d "$WINEPREFIX" ] || wine winecfg -v win10
  wine "$@"' wine "$folder/python/python.exe" "$@" 2>&1 | cat
