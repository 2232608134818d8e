# The sources of vLLM and SGLang, without binaries, and the wheels that they import beside mlaquant's dependencies:
# 23 MB in all. GPU_PYTHON is the version of Python on the GPU machine, if that is another.
vllm=0.36.0 sglang=1.0.1
download() { python -m pip download --quiet --no-deps "$@"; }
wheels() {
    download --only-binary :all: --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
        ${GPU_PYTHON:+--python-version "$GPU_PYTHON"} --dest "bundle/$1" "${@:2}"
}
rm -rf bundle sources
wheels vllm compressed-tensors==0.20.1 humming-kernels==0.1.20
wheels sglang compressed-tensors==0.18.0 apache-tvm-ffi==0.1.11
wheels common cachetools loguru msgspec orjson pybase64

# pip runs a source package's setup.py even to download it.
python -m pip install --quiet --no-deps setuptools-scm==9.* setuptools-rust==1.* semantic-version==2.*
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$vllm download --no-binary vllm --no-build-isolation vllm==$vllm
download --only-binary :all: sglang==$sglang
mkdir -p sources/vllm
tar -xf vllm-$vllm.tar.gz -C sources/vllm --strip-components 1 vllm-$vllm/{vllm,vllm.egg-info,csrc}
python -m zipfile -e sglang-$sglang-*.whl sources/sglang
(cd sources && find vllm/vllm* vllm/csrc/{core,torch_*,moe/{torch_*,marlin*},quantization/marlin} sglang/sglang -type f) |
    grep -E '\.(py|cu|cuh|h|hpp|cpp)$|PKG-INFO|srt/[^=]*\.json$' |
    grep -Pv '/(test|benchmark|multimodal_gen|flash_attn)/|vllm/models/.*/(amd|nvidia)/' |
    grep -Pv 'srt/models/(?!deepseek_v2|registry|utils)\w+\.py' |
    XZ_OPT=-2 tar -cJf bundle/sources.tar.xz -C sources -T -
rm -r sources vllm-$vllm.tar.gz sglang-$sglang-*.whl
