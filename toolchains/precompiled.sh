#!/bin/sh
# Usage: precompiled.sh make|use COMMAND...
#
# A precompiled header holds the paths of its machine, so each machine makes its own. Beside it
# goes a checksum of the headers in it, by which ccache knows the files that use it.
set -eu
mode=$1
shift

if [ "$mode" = use ]; then
    export CCACHE_PCH_EXTSUM=1 CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_ctime
    # For a worker, gcc reads the header as text. clang would ask the worker for the compiled one.
    case " $* " in *" -include-pch "*) export DISTCC_HOSTS="${BUILDKIT_LOCAL_HOSTS-}" ;; esac
    exec "$@"
fi

BUILDKIT_UNCACHED=1 "$@"
for argument; do
    case ${previous-} in
    -o) output=$argument ;;
    -MF) dependencies=$argument ;;
    esac
    previous=$argument
done
sed -e '1s/^[^:]*://' -e 's/\\$//' "$dependencies" | xargs cat >"$output.text"
sha256sum <"$output.text" >"$output.sum"
rm "$output.text"
