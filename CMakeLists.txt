cmake_minimum_required(VERSION 3.20)
project(ck_bquant VERSION 0.1.0 LANGUAGES CXX)

add_library(ck_bquant INTERFACE)
target_include_directories(ck_bquant INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(ck_bquant INTERFACE cxx_std_20)

add_subdirectory(python)
