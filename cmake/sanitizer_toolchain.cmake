# The usual toolchain with Clang as its compiler, since only Clang has libFuzzer. The C and C++ libraries stay
# GCC's, which the packaged libraries were built for.
include(${CMAKE_CURRENT_LIST_DIR}/toolchain.cmake)

causeway_find_environment(sanitize clang)
set(CMAKE_CXX_COMPILER ${clang}/bin/clang++)
set(clang_flags --no-default-config --target=x86_64-conda-linux-gnu --gcc-toolchain=${toolchain}
                --sysroot=${toolchain}/x86_64-conda-linux-gnu/sysroot)
list(JOIN clang_flags " " CMAKE_CXX_FLAGS_INIT)
string(APPEND CMAKE_EXE_LINKER_FLAGS_INIT " -fuse-ld=lld")
