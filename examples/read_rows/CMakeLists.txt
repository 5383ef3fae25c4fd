cmake_minimum_required(VERSION 3.25)
project(read_rows LANGUAGES CXX)

find_package(kconv 0.1 REQUIRED)

add_executable(read_rows read_rows.cc)
target_link_libraries(read_rows PRIVATE kconv::reader)
