#!/usr/bin/env bash
# Usage: scripts/test.sh BUILD_FOLDER
# Runs CTest and pytest on a finished build, then prints the count of test cases in both.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$(realpath "$1")
reports=$build/test-reports
rm -rf "$reports"
mkdir "$reports"
# A sanitizer writes to a file, so that no report is lost in a process that a test expects to fail.
source scripts/sanitizer_options.sh
set_sanitizer_options "$reports/sanitizer"
CAUSEWAY_SANITIZE=$(sed -n 's/^CAUSEWAY_SANITIZE:STRING=//p' "$build/CMakeCache.txt")
export CAUSEWAY_SANITIZE
# Open MPI would map a table at an address that ThreadSanitizer keeps for itself.
if [[ $CAUSEWAY_SANITIZE == thread ]]; then export PMIX_MCA_gds=hash; fi
scripts/environment.sh pytest

patience=1200
if [[ -n $CAUSEWAY_SANITIZE ]]; then patience=7200; fi

status=0
GTEST_OUTPUT=xml:$reports/ .env/toolchain/bin/ctest --test-dir "$build" --output-on-failure \
  --no-tests=error --timeout "$patience" || status=1
CAUSEWAY_BIN=${CAUSEWAY_BIN:-$build/causeway} PYTHONNOUSERSITE=1 \
  .env/pytest/bin/python -m pytest --junitxml "$reports/pytest.xml" || status=1
for report in "$reports"/sanitizer.*; do
  [[ -e $report ]] || continue
  cat "$report" >&2
  status=1
done

# Prints the sum of one attribute over every test suite in the reports.
total() {
  grep -h -o '<testsuite [^>]*>' "$reports"/*.xml | grep -o " $1=\"[0-9]*\"" |
    awk -F'"' '{ sum += $2 } END { print sum + 0 }'
}
failed=$(($(total failures) + $(total errors)))
skipped=$(total skipped)
passed=$(($(total tests) - failed - skipped))
# A program that crashes writes no report.
if ((status != 0 && failed == 0)); then failed=1; fi
echo "$passed passed, $failed failed, $skipped skipped"
exit "$status"
