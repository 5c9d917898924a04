find_package(Threads REQUIRED)
target_sources(_native PRIVATE bindings.cpp)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

function(add_cpu_instance isa header)
  set(target cpu_${isa})
  add_library(${target} OBJECT instance.cpp)
  target_link_libraries(${target} PRIVATE ck_bquant)
  target_compile_definitions(${target} PRIVATE CK_CPU_ISA=${isa} CK_CPU_ISA_HEADER="ck_bquant/arch/cpu/${header}")
  # The scalar conversions vectorize only at -O3, and only if their branches may become selects.
  target_compile_options(${target} PRIVATE -O3 -fno-trapping-math ${ARGN})
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(_native PRIVATE ${target})
endfunction()

# Oldest first: of an inline function that several instances share, the linker keeps the first copy.
add_cpu_instance(Portable portable.hpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  add_cpu_instance(Avx2 avx2.hpp ${avx2})
  add_cpu_instance(Avx512 avx512.hpp ${avx512})
  add_cpu_instance(Avx512Bf16 avx512.hpp ${avx512} -mavx512bf16)
endif()
