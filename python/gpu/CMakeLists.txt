target_sources(_native PRIVATE bindings.cpp)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

# The HIP variant is a module of its own. Like the other, it links no driver, so only HIP's headers are needed.
find_path(CK_BQUANT_HIP_INCLUDE hip/hip_runtime_api.h HINTS $ENV{ROCM_PATH}/include /opt/rocm/include)
if(NOT CK_BQUANT_HIP_INCLUDE)
  return()
endif()
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"
  RESULT_VARIABLE torch_is_missing)
if(torch_is_missing)
  message(WARNING "ROCm was found, but the HIP launcher needs torch to build: pass --no-build-isolation to pip")
  return()
endif()

set(hipified ${CMAKE_CURRENT_BINARY_DIR}/bindings_hip.cpp)
add_custom_command(
  OUTPUT ${hipified}
  COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/hipify.py ${CMAKE_CURRENT_SOURCE_DIR}/bindings.cpp ${hipified}
  DEPENDS hipify.py bindings.cpp
  VERBATIM)
pybind11_add_module(_hip NO_EXTRAS ${hipified})
target_compile_definitions(_hip PRIVATE __HIP_PLATFORM_AMD__)
target_include_directories(_hip PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(_hip SYSTEM PRIVATE ${CK_BQUANT_HIP_INCLUDE})
target_link_libraries(_hip PRIVATE ck_bquant ${CMAKE_DL_LIBS})
install(TARGETS _hip DESTINATION ck_bquant)
