#!/bin/sh
# Usage: in-a-slot.sh COMMAND...  Runs it once a job is free. Each job is a lock on a file beside
# this one, which the kernel frees however the command ends.
unset BUILDKIT_SLOT # a compiler that starts another must not wait for itself

# A question may have a time limit, and one end of a pipe may wait for the other.
for argument; do
    case $argument in
    - | /dev/stdin | -E | -M | -MM | --version | -vV | -dump[mvf]* | -print-* | --print*)
        exec "$@"
        ;;
    esac
done

folder=${0%/*}
exec 8>"$folder/first-in-line"
"$folder/flock" 8 || exit
while :; do
    for job in "$folder"/job-*; do
        exec 9>"$job"
        "$folder/flock" -n 9 && exec "$@" 8>&-
    done
    sleep 0.02
done
