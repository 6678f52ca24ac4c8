#!/usr/bin/env bash
# Usage: scripts/fuzz.sh BUILD_FOLDER SECONDS TARGET...
# Runs each fuzzer for so many seconds of processor time, which a busy machine does not shorten.
# What each has learnt stays in BUILD_FOLDER/fuzz for its next run, beside its log and any failing input.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
source scripts/sanitizer_options.sh
set_sanitizer_options stderr

build=$1
seconds=$2

# Returns the fuzzer's status.
run() {
  local target=$1 folder=$2
  mkdir -p "$folder/corpus"
  if [[ $target == request ]]; then  # the schemas of the grammar's own tests are seeds too
    sed 's/^/80/' tests/data/schemas/accepted.jsonl | split --lines 1 - "$folder/corpus/schema-"
  fi
  "$build/fuzz_$target" -dict="tests/fuzz/dictionaries/$target.dict" -max_len=4096 -timeout=120 \
    -artifact_prefix="$folder/" -print_final_stats=1 -print_funcs=0 -entropic_scale_per_exec_time=1 \
    "$folder/corpus" "tests/fuzz/inputs/$target" 2>"$folder/log" &
  local fuzzer=$! ticks stat
  ticks=$((seconds * $(getconf CLK_TCK)))
  trap 'kill "$!"; exit 130' INT TERM
  while read -r -a stat 2>/dev/null <"/proc/$fuzzer/stat"; do
    if ((stat[13] + stat[14] >= ticks)); then  # user and system time
      kill -USR1 "$fuzzer"
      break
    fi
    sleep 1
  done
  wait "$fuzzer"
}

failed=()
for target in "${@:3}"; do
  folder=$build/fuzz/$target
  if run "$target" "$folder"; then
    echo "$target: clean after $(sed -n 's/^stat::number_of_executed_units: *//p' "$folder/log") inputs"
  else
    tail -n 60 "$folder/log" >&2
    failed+=("$target")
  fi
done
((${#failed[@]} == 0)) || fail "these fuzzers found a fault: ${failed[*]}"
