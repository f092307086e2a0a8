#!/bin/sh
# The profile's C++ compiler, for JavaCPP. That would write every folder that it links from into the
# library's rpath. It also asks for -lNAME where a jar or a library's folder has only libNAME.so.0.
name_in_full() {
    for option; do
        case $option in -L*) ;; *) continue ;; esac
        for file in "${option#-L}/lib${argument#-l}.so" "${option#-L}/lib${argument#-l}.so".*; do
            [ -f "$file" ] && argument=-l:${file##*/} && return
        done
    done
}

for argument; do
    shift
    case $argument in
    -Wl,-rpath,/*) argument=-Wl,-rpath-link,${argument#-Wl,-rpath,} ;;
    -l*) name_in_full "$@" ;;
    esac
    set -- "$@" "$argument"
done
