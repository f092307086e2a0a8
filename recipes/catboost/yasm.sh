#!/bin/sh
# catboost has one assembly file, in NASM syntax, and calls yasm on it. conda-forge has only nasm,
# which names its debug formats differently. It runs beside the source, to find its includes there
# and to record no path.
for argument; do
    shift
    case $argument in
    -g | dwarf2) ;;
    *.asm) cd "${argument%/*}" && set -- "$@" "${argument##*/}" ;;
    *) set -- "$@" "$argument" ;;
    esac
done
exec nasm "$@"
