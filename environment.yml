# A GPU workstation, with the versions that made the book's records. Create and activate it, then
# run `make quick-kernels`.
name: kernel-casebook
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.12.15
  - cuda-version=13.0
  - cuda-nvcc=13.0.88
  - cuda-cudart-dev=13.0.96
  - libcublas-dev=13.1.0.3
  - libcurand-dev=10.4.0.35
  - libcusolver-dev=12.0.4.66
  - libcusparse-dev=12.6.3.3
  - make=4.4.1
  - nodejs=26.10.0
  - pip=26.2.1
  # pip's torch loads the system's libstdc++, which may be old. So nothing that Python loads may
  # need a new one: neither what this compiler builds, nor SQLite, whose other build does.
  - gxx=11.4.0
  - sysroot_linux-64=2.28
  - libsqlite=3.53.4=h0c1763c_0
  - pip:
      - torch==2.11.0  # built for CUDA 13.0
      - torchvision==0.26.0  # flash-attn's GPT model imports it
      - triton==3.6.0
      - transformers==5.17.0
      - safetensors==0.8.0
      - numpy==2.3.5  # newer ones break Triton 3.6's interpreter
      - jupyter-book==1.0.4.post1
      - jupyterlab==4.7.0
      - papermill==2.7.0
      - matplotlib==3.11.2
      - ipywidgets==8.1.9
      - -r .ci/workstation.lock  # and all that those need
      - -e .
      # These are built against the torch above, so `make quick-kernels` installs them afterwards:
      #   mamba-ssm==2.3.2.post1
      #   causal-conv1d==1.7.0
      #   flash-attn==2.8.3.post2
      #   specforge==0.2.0

  # What the conda packages above need.
  - _openmp_mutex=4.5
  - binutils_impl_linux-64=2.40
  - binutils_linux-64=2.40
  - bzip2=1.0.8
  - c-ares=1.34.8
  - ca-certificates=2026.10.18
  - cuda-cccl_linux-64=13.0.85
  - cuda-crt-dev_linux-64=13.0.88
  - cuda-crt-tools=13.0.88
  - cuda-cudart=13.0.96
  - cuda-cudart-dev_linux-64=13.0.96
  - cuda-cudart-static=13.0.96
  - cuda-cudart-static_linux-64=13.0.96
  - cuda-cudart_linux-64=13.0.96
  - cuda-driver-dev_linux-64=13.0.96
  - cuda-nvcc-dev_linux-64=13.0.88
  - cuda-nvcc-impl=13.0.88
  - cuda-nvcc-tools=13.0.88
  - cuda-nvcc_linux-64=13.0.88
  - cuda-nvrtc=13.0.88
  - cuda-nvvm-dev_linux-64=13.0.88
  - cuda-nvvm-impl=13.0.88
  - cuda-nvvm-tools=13.0.88
  - gcc=11.4.0
  - gcc_impl_linux-64=11.4.0
  - gcc_linux-64=11.4.0
  - gxx_impl_linux-64=11.4.0
  - gxx_linux-64=11.4.0
  - icu=78.3
  - kernel-headers_linux-64=4.18.0
  - ld_impl_linux-64=2.40
  - libabseil=20260526.0
  - libbrotlicommon=1.2.1
  - libbrotlidec=1.2.1
  - libbrotlienc=1.2.1
  - libcublas=13.1.0.3
  - libcurand=10.4.0.35
  - libcusolver=12.0.4.66
  - libcusparse=12.6.3.3
  - libev=4.33
  - libexpat=2.8.5
  - libffi=3.7.0
  - libgcc=16.2.0
  - libgcc-devel_linux-64=11.4.0
  - libgcc-ng=16.2.0
  - libgomp=16.2.0
  - liblzma=5.8.3
  - libnghttp2=1.68.1
  - libnsl=2.0.1
  - libnvjitlink=13.2.51
  - libnvptxcompiler-dev=13.0.88
  - libnvptxcompiler-dev_linux-64=13.0.88
  - libpython=3.12.15
  - libsanitizer=11.4.0
  - libstdcxx=16.2.0
  - libstdcxx-devel_linux-64=11.4.0
  - libstdcxx-ng=16.2.0
  - libuuid=2.42.4
  - libuv=1.52.1
  - libxcrypt=4.4.38
  - libzlib=1.3.2
  - ncurses=6.6
  - openssl=3.6.5
  - packaging=26.3
  - readline=8.3
  - setuptools=81.0.0
  - tk=8.6.13
  - tzdata=2026c
  - wheel=0.48.0
  - zstd=1.5.7
