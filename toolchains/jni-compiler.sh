#!/bin/sh
# The profile's C++ compiler, for JavaCPP. That would write every folder that it links from into the
# library's rpath.
for argument; do
    shift
    case $argument in
    -Wl,-rpath,/*) argument=-Wl,-rpath-link,${argument#-Wl,-rpath,} ;;
    esac
    set -- "$@" "$argument"
done
