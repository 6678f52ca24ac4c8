#!/bin/sh
# The symbolizer that a sanitized process starts; the sanitizer knows it by the start of this file's name.
# When one rank fails, mpirun signals the others' process groups. The symbolizer leaves its rank's group,
# since a leak check that lost it could not match the suppressions.
exec setsid "${0%/*}/../.env/sanitize/bin/llvm-symbolizer" "$@"
