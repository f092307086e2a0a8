#!/bin/sh
# Usage: as-built.sh PROGRAM LINK-COMMAND...  Writes PROGRAM where the command would write.
set -eu
program=$1
for argument; do
    case ${previous-} in
    -o) cp -- "$program" "$argument" ;;
    esac
    previous=$argument
done
