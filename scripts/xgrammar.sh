#!/usr/bin/env bash
# Usage: scripts/xgrammar.sh COMPILER ARCHIVER [FLAG...]
# Prints a folder that holds XGrammar's include/, libxgrammar.a and licences/, and makes what the user's cache lacks.
#
# pip fetches the source package, so its settings choose the index. XGRAMMAR_SDIST names a copy to use instead.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

compiler=$1
archiver=$2
version=0.2.9
sha256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
flags=(-std=c++17 -fPIC -w -DNDEBUG -DXGRAMMAR_ENABLE_CPPTRACE=0 -DXGRAMMAR_LOG_CUSTOMIZE=1
  -Iinclude -I3rdparty/picojson -I3rdparty/dlpack/include "${@:3}")

key=$({ echo "$sha256 ${flags[*]}" && "$compiler" --version; } | sha256sum | cut -c1-12)
prefix=$cache_dir/xgrammar/$version-$key

# Puts the source package in folder $1.
fetch() {
  local package=$1/xgrammar-$version.tar.gz
  if [[ -n ${XGRAMMAR_SDIST:-} ]]; then
    cp "$XGRAMMAR_SDIST" "$package"
  else
    scripts/environment.sh fetch
    echo "xgrammar==$version --hash=sha256:$sha256" >"$1/requirements.txt"
    .env/fetch/bin/python -m pip download --quiet --no-deps --no-binary xgrammar --no-build-isolation \
      --require-hashes --requirement "$1/requirements.txt" --dest "$1" >&2 ||
      fail "pip cannot fetch XGrammar $version: set XGRAMMAR_SDIST to a copy of its source package"
  fi
  sha256sum --check --status <<<"$sha256  $package" || fail "XGrammar's source package has the wrong SHA-256"
}

# Runs in the unpacked source. We give XGrammar only EBNF, so the rest must link but never runs.
compile() {
  local unused='converter|structural_tag|testing' source
  for source in cpp/*.cc cpp/support/*.cc cpp/converter_ext/*.cc; do
    if [[ $source =~ $unused ]]; then echo "-O0 $source"; else echo "-O2 $source"; fi
  done | xargs -L 1 -P "${JOBS:-$(nproc)}" "$compiler" "${flags[@]}" -c
  "$archiver" rcs libxgrammar.a ./*.o
}

build_library() {
  say "Building XGrammar $version in $prefix. This takes a few minutes, once."
  compile >&2
  mkdir built
  cp -r 3rdparty/dlpack/include/dlpack include
  mv include libxgrammar.a built
  mv built "$prefix"
}

# DLPack and picojson are compiled into the library.
keep_licences() {
  mkdir licences
  cp LICENSE NOTICE licences
  cp 3rdparty/dlpack/LICENSE licences/LICENSE.dlpack
  sed '/\*\//q' 3rdparty/picojson/picojson.h >licences/LICENSE.picojson
  mv licences "$prefix"
}

mkdir -p "$cache_dir/xgrammar"
exec 8>"$prefix.lock"
[[ -d $prefix/licences ]] || flock 8
if [[ ! -d $prefix/licences ]]; then
  scratch=$(mktemp -d "$prefix.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  fetch "$scratch"
  cd "$scratch"
  tar --strip-components 1 -xf "xgrammar-$version.tar.gz"
  [[ -d $prefix ]] || build_library
  keep_licences
fi
echo "$prefix"
