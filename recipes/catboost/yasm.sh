#!/bin/sh
# catboost has one assembly file, in NASM syntax, and calls yasm on it. conda-forge has only nasm,
# which names its debug formats differently and does not look for includes beside the source.
for argument; do
    shift
    case $argument in
    -g | dwarf2) ;;
    *.asm) set -- "$@" -I "${argument%/*}" "$argument" ;;
    *) set -- "$@" "$argument" ;;
    esac
done
exec nasm --reproducible "$@"
