#!/bin/sh
# The mpirun of Causeway's own Open MPI, which has to be told where it was unpacked.
prefix=$(dirname "$(dirname "$(readlink -f "$0")")")/lib/causeway
export OPAL_PREFIX="$prefix" PMIX_PREFIX="$prefix" PRTE_PREFIX="$prefix" HOME="${HOME:-/}"
exec "$prefix/bin/mpirun" "$@"
