# Defines the target `xgrammar`. The library is built once into the user's cache, for every clone and build.
set(xgrammar_script ${PROJECT_SOURCE_DIR}/scripts/xgrammar.sh)
if(CAUSEWAY_SANITIZE)
  separate_arguments(xgrammar_flags UNIX_COMMAND "${CMAKE_CXX_FLAGS}")
  list(APPEND xgrammar_flags -fsanitize=${CAUSEWAY_SANITIZE} -gline-tables-only -fno-omit-frame-pointer)
endif()
execute_process(COMMAND ${xgrammar_script} ${CMAKE_CXX_COMPILER} ${CMAKE_AR} ${xgrammar_flags}
  OUTPUT_VARIABLE xgrammar_prefix OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${xgrammar_script} ${xgrammar_prefix}/licences/LICENSE)

add_library(xgrammar STATIC IMPORTED GLOBAL)
set_target_properties(xgrammar PROPERTIES
  IMPORTED_LOCATION ${xgrammar_prefix}/libxgrammar.a
  INTERFACE_INCLUDE_DIRECTORIES ${xgrammar_prefix}/include
  INTERFACE_LINK_LIBRARIES Threads::Threads)
