# libbigru, its header, and the files by which CMake and pkg-config find them: the install component `c`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

file(STRINGS ${PROJECT_SOURCE_DIR}/pyproject.toml version REGEX "^version = ")
string(REGEX REPLACE "version = \"(.*)\"" "\\1" version "${version}")

# nlohmann/json is only headers. They come from the system, from a Python environment, or else through pip.
find_package(Python QUIET COMPONENTS Interpreter)
if(Python_Interpreter_FOUND)
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
    OUTPUT_VARIABLE python_path)
endif()
set(downloads ${CMAKE_CURRENT_BINARY_DIR}/downloads)
macro(find_json)
  find_path(BIGRU_JSON_INCLUDE_DIR nlohmann/json.hpp HINTS ${python_path} ${downloads}
    PATH_SUFFIXES nlohmann_json/include NO_CMAKE_FIND_ROOT_PATH NO_CACHE)
endmacro()
find_json()
if(NOT BIGRU_JSON_INCLUDE_DIR AND Python_Interpreter_FOUND)
  message(STATUS "nlohmann/json is not installed; downloading it with pip")
  execute_process(COMMAND ${Python_EXECUTABLE} -m pip install --quiet --no-deps --target ${downloads}
    nlohmann-json==3.12.0)
  find_json()
endif()
if(NOT BIGRU_JSON_INCLUDE_DIR)
  message(FATAL_ERROR "The C library needs nlohmann/json: install it (nlohmann-json3-dev on Debian), "
    "set BIGRU_JSON_INCLUDE_DIR, or pass -DBIGRU_C_LIBRARY=OFF.")
endif()
# A copy, since pip's build environments do not last, and a cross-compiler must not search /usr/include.
file(COPY ${BIGRU_JSON_INCLUDE_DIR}/nlohmann DESTINATION json)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(bigru SHARED ${sources})
add_library(bigru::bigru ALIAS bigru)
target_compile_definitions(bigru PRIVATE BIGRU_VERSION="${version}")
target_include_directories(bigru PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/csrc/include>)
target_include_directories(bigru SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/json)
target_link_libraries(bigru PRIVATE bigru_engine)
# Two units: most of the time goes into reading the JSON library, and the engine's headers.
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP calls)
set_source_files_properties(container.cpp model_file.cpp stream_file.cpp PROPERTIES UNITY_GROUP files)
set_target_properties(bigru PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# The pool's threads never end, so dlclose must not unmap their code. Symbols are bound as the library
# loads, since binding one later would take a lock within an audio callback.
target_link_options(bigru PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LINKER:-z,nodelete LINKER:-z,now)

if(SKBUILD)
  set(lib bigru_rt/c/lib)
  set(include bigru_rt/c/include)
else()
  set(lib ${CMAKE_INSTALL_LIBDIR})
  set(include ${CMAKE_INSTALL_INCLUDEDIR})
  set_target_properties(bigru PROPERTIES SOVERSION 0)  # it takes a symbolic link, which a wheel cannot hold
endif()
cmake_path(ABSOLUTE_PATH lib BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE full_lib)
cmake_path(ABSOLUTE_PATH include BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE full_include)
cmake_path(RELATIVE_PATH full_include BASE_DIRECTORY ${full_lib} OUTPUT_VARIABLE include_from_lib)
configure_file(bigru.pc.in bigru.pc @ONLY)
write_basic_package_version_file(bigruConfigVersion.cmake VERSION ${version} COMPATIBILITY SameMajorVersion)

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME c)
install(TARGETS bigru EXPORT bigru LIBRARY DESTINATION ${lib} INCLUDES DESTINATION ${include})
install(FILES ${PROJECT_SOURCE_DIR}/csrc/include/bigru.h DESTINATION ${include})
install(EXPORT bigru FILE bigruConfig.cmake NAMESPACE bigru:: DESTINATION ${lib}/cmake/bigru)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/bigruConfigVersion.cmake DESTINATION ${lib}/cmake/bigru)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/bigru.pc DESTINATION ${lib}/pkgconfig)
