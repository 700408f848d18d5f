cmake_minimum_required(VERSION 3.22)
project(bigru_examples LANGUAGES C)

find_package(bigru CONFIG REQUIRED)

foreach(example pronounce live_stream)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE bigru::bigru)
endforeach()
