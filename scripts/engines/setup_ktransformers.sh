# KTransformers' fork of SGLang, its CPU kernels, and the dependencies that a server without a GPU needs.
install() { python -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: "$@"; }
install --no-deps sglang-kt==0.7.2 kt-kernel==0.7.2 transformers-kt==5.6.0.post6
install aiohttp einops fastapi gguf 'huggingface-hub<2' msgspec openai==2.6.1 orjson partial_json_parser pillow \
    prometheus-client pybase64 python-multipart pyzmq sentencepiece setproctitle 'tokenizers<=0.23.0' uvicorn uvloop
rm -rf lib/*/site-packages/{sgl_kernel,deep_gemm,triton_kernels} # they need a GPU to be imported
