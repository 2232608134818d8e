# vLLM's wheel, the packages that its server imports, its CPU kernels and our plugin. What else it asks for is for GPUs,
# images and sound. The kernels need g++ 12 and a CPU with AVX2.
version=0.36.0
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
install() { python -m pip install --quiet --no-compile --no-deps --only-binary :all: "$@"; }

install vllm==$version \
    aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 anthropic==2.25.0 apache-tvm-ffi==0.1.16 blake3==1.0.12 \
    cachetools==8.0.5 cbor2==6.3.0 cloudpickle==3.1.3 compressed-tensors==0.20.1 docstring-parser==0.18.0 \
    einops==0.8.2 fastapi==0.136.3 frozenlist==1.8.0 ijson==3.6.0 jiter==0.21.0 jmespath==1.1.0 lark==1.2.2 \
    llguidance==1.7.6 meteorjson==3.13.0 mistral-common==1.13.1 model-hosting-container-standards==0.1.16 \
    msgspec==0.23.0 multidict==7.3.0 openai==3.76.1 opentelemetry-api==1.46.2 oss-harmony==0.0.12 \
    partial-json-parser==0.2.1.1.post7 pillow==13.0.0 prometheus-client==0.27.0 \
    prometheus-fastapi-instrumentator==8.1.0 propcache==0.5.4 protobuf==7.37.1 py-cpuinfo==9.0.0 pybase64==1.5.4 \
    pycountry==26.2.16 pydantic-extra-types==2.11.1 python-json-logger==4.2.0 python-multipart==0.0.37 pyzmq==27.3.0 \
    semantic-version==2.10.0 sentencepiece==0.2.3 setproctitle==1.3.8 setuptools-rust==1.12.0 setuptools-scm==9.2.2 \
    sniffio==1.3.1 starlette==1.11.2 supervisor==4.3.0 uvicorn==0.58.0 uvloop==0.24.0 watchfiles==1.3.0 \
    xgrammar==0.2.9 yarl==1.25.1

# pip runs a source package's setup.py even to download it.
VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
    python -m pip download --quiet --no-deps --no-binary vllm --no-build-isolation vllm==$version
tar -xf vllm-$version.tar.gz vllm-$version/csrc
python "$(dirname "$0")/vllm_cpu/build.py" vllm-$version "$packages/vllm"

plugin=$packages/mlaquant_cpu-0.dist-info
mkdir -p "$plugin"
printf 'Metadata-Version: 2.1\nName: mlaquant-cpu\nVersion: 0\n' > "$plugin/METADATA"
printf '[vllm.general_plugins]\ncpu = engines.vllm_cpu.plugin:register\n' > "$plugin/entry_points.txt"
