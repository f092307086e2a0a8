#!/bin/sh
# catboost has one assembly file, in NASM syntax, and calls yasm on it. conda-forge has only nasm,
# which takes the same options except for the debug format.
for argument; do
    shift
    case $argument in
    -g | dwarf2) ;;
    *) set -- "$@" "$argument" ;;
    esac
done
exec nasm "$@"
