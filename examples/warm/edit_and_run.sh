#!/usr/bin/env bash
# Runs a copy of examples/changed cold, then warm, and then warm after an edit that breaks it.
set -uo pipefail
folder=$(mktemp -d)
cp "$(dirname "${BASH_SOURCE[0]}")"/../changed/*.py "$folder"
cd "$folder" || exit
export XDG_RUNTIME_DIR=$folder  # So that your own servers are left alone.
trap 'torchrig warm stop; rm -rf "$folder"' EXIT
TIMEFORMAT="%R s"

time torchrig test --warm -q
torchrig warm status
time torchrig test --warm -q
echo 'raise ImportError("edited")' >>ops.py
time torchrig test --warm -q --tb=line
