#!/bin/sh
# Usage: in-a-slot.sh COMMAND...  Runs it once a job is free. Each line in the pipe is a free job.
unset BUILDKIT_SLOT # a compiler that starts another must not wait for itself
exec 9<>"${0%/*}/free"
read -r _ <&9 || exit
trap 'echo >&9' EXIT
trap 'exit 143' HUP INT TERM
"$@" 9>&-
