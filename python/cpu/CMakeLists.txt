target_sources(_native PRIVATE bindings.cpp)
