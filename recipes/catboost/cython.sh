#!/bin/sh
# Cython records its sources' paths, and shortens only those below its working folder.
case $1 in
/*.pyx) cd "${1%/catboost/python-package/*}" || exit ;;
esac
exec python -m cython "$@"
