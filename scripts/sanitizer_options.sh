# shellcheck shell=bash
# Sourced by the scripts that may run a sanitized build.

# Makes any report end its process. $1 is "stderr", or a path to which each process adds its id.
set_sanitizer_options() {
  local common="halt_on_error=1 log_path='$1' external_symbolizer_path='$PWD/scripts/llvm-symbolizer.sh'"
  export ASAN_OPTIONS="$common check_initialization_order=1"
  export LSAN_OPTIONS="suppressions='$PWD/tests/support/leaks.supp' print_suppressions=0"
  export UBSAN_OPTIONS="$common print_stacktrace=1"
  # A rank that has lost another exits on purpose without joining. In any other case std::thread would abort.
  export TSAN_OPTIONS="$common second_deadlock_stack=1 report_thread_leaks=0"
}
