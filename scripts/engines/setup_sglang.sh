# SGLang's wheel, and those of its dependencies that a server without GPU kernels, grammars or images needs.
install() { python -m pip install --quiet --no-compile --no-warn-conflicts --only-binary :all: "$@"; }
install --no-deps sglang==1.0.1 transformers==5.19.0 compressed-tensors==0.18.0
install aiohttp blake3 einops fastapi gguf 'meteorjson<4' msgspec openai==2.8.0 orjson partial_json_parser 'pillow<13' \
    prometheus-client pybase64 python-multipart pyzmq sentencepiece==0.2.1 setproctitle uvicorn uvloop
