target_sources(_native PRIVATE bindings.cpp)
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})
