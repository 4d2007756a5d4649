cmake_minimum_required(VERSION 3.19)
project(fedet_train CXX)

# Pass -DCMAKE_PREFIX_PATH=<the folder of the installed executorch package>.
find_package(executorch REQUIRED)
find_package(nlohmann_json REQUIRED)

add_executable(train train.cpp)
target_compile_features(train PRIVATE cxx_std_17)
target_include_directories(train PRIVATE ${EXECUTORCH_INCLUDE_DIRS})
target_compile_definitions(train PRIVATE ${EXECUTORCH_COMPILE_DEFINITIONS})
target_link_libraries(train PRIVATE ${EXECUTORCH_LIBRARIES} nlohmann_json::nlohmann_json)
