#!/bin/sh
# Starts the application with the Python in this folder, wherever the folder is.
buildkit_path=$0
if [ -L "$buildkit_path" ]; then buildkit_path=$(readlink -f -- "$buildkit_path"); fi
case $buildkit_path in /*) ;; *) buildkit_path=$PWD/$buildkit_path ;; esac
buildkit_root=${buildkit_path%/*}/@ROOT@
unset PYTHONHOME PYTHONPATH
export PATH="$buildkit_root/python/bin${PATH:+:$PATH}"
[ -d /usr/share/zoneinfo ] || export TZDIR="${TZDIR:-$buildkit_root/python/share/zoneinfo}"
