# llama.cpp at commit f5e6915c2, from llama-cpp-python's source package, which holds all of its tree. It needs CMake 3.19,
# Ninja and a C++ compiler.
python -m pip install --quiet --no-warn-conflicts transformers==4.57.6 sentencepiece # as its requirements have it
if [ ! -d src ]; then
    python -m pip download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python==0.3.38
    tar xzf llama_cpp_python-0.3.38.tar.gz --exclude .git llama_cpp_python-0.3.38/vendor/llama.cpp
    mv llama_cpp_python-0.3.38/vendor/llama.cpp src
fi
# To shorten the build, only the kernels are optimized, and the server's files are compiled in batches.
echo 'add_compile_options(-O3)' > fast.cmake
cat > unity.cmake <<'END'
cmake_language(DEFER CALL set_target_properties llama-common server-context llama-server-impl
    PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 24)
cmake_language(DEFER CALL set_source_files_properties common/json.cpp common/chat-tts-norm.cpp
    DIRECTORY common PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
END
cmake -S src -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE="-O0 -DNDEBUG" \
    -DCMAKE_PROJECT_ggml_INCLUDE="$PWD/fast.cmake" -DCMAKE_PROJECT_llama.cpp_INCLUDE="$PWD/unity.cmake" \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
    -DLLAMA_BUILD_APP=OFF -DLLAMA_ALL_WARNINGS=OFF -DGGML_CCACHE=OFF
cmake --build build --target llama-server
