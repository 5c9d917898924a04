add_library(cpu_cast OBJECT loops.cpp)
target_link_libraries(cpu_cast PRIVATE ck_bquant)
# The conversions vectorize only at -O3, and only if their branches may become selects.
target_compile_options(cpu_cast PRIVATE -O3 -fno-trapping-math)
set_target_properties(cpu_cast PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)

target_sources(_native PRIVATE bindings.cpp)
target_link_libraries(_native PRIVATE cpu_cast)
