# Fails if one instruction set's objects define code under a name that another's could define too.
# The linker would keep one copy, and a baseline caller might get AVX-512.
set(isas baseline avx2 avx512)
list(FIND isas ${ISA} number)
list(FILTER OBJECTS EXCLUDE REGEX "\\.[gp]ch$")  # Precompiled headers are listed among them.
execute_process(COMMAND ${NM} --demangle --defined-only ${OBJECTS}
  OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(REGEX REPLACE "[][;]" "_" listing "${listing}")
string(REGEX MATCHALL " [TW] [^\n]*" symbols "${listing}")
if(NOT symbols)
  message(FATAL_ERROR "nm listed no code")
endif()
# nm leaves very long names mangled, and a namespace then stands between two lengths.
list(FILTER symbols EXCLUDE REGEX "::${ISA}::|[0-9]${ISA}[0-9]|\\(hotloop::Isa\\)${number}|__clang_call_terminate")
if(symbols)
  list(JOIN symbols "\n" symbols)
  message(FATAL_ERROR "These names do not say that they are ${ISA} code:\n${symbols}")
endif()
