# `make images REGISTRY=...` builds the targets operator and train, and pushes them.

# Any Linux image with Python 3.14 and its venv module. For GPUs it needs Python's
# headers too, and gcc or apt.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS environment
RUN python3 -m venv /opt/outlast
ENV PATH=/opt/outlast/bin:$PATH PYTHONUNBUFFERED=1

# Each extra's requirements are a file of their own, so a change to the source reinstalls none.
FROM environment AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist /source \
    && for extra in operator train; do python -c "import sys, tomllib; \
p = tomllib.load(sys.stdin.buffer)['project']; \
print(*p['dependencies'], *p['optional-dependencies'][sys.argv[1]], sep='\n')" \
        $extra </source/pyproject.toml >/dist/$extra.txt || exit; done

# pip compiles bytecode as it installs. Without it every process would compile torch and Ray anew.
FROM environment AS operator
COPY --from=wheel /dist/operator.txt /opt/outlast/
RUN pip install --no-cache-dir --compile -r /opt/outlast/operator.txt
COPY --from=wheel /dist/*.whl /opt/outlast/
RUN pip install --no-cache-dir --compile --no-deps /opt/outlast/*.whl \
    && echo outlast:x:1000:1000::/tmp:/bin/sh >>/etc/passwd
USER 1000:1000
CMD ["python", "-m", "outlast_operator"]

FROM environment AS train
# Plain `torch` is the CUDA build, which brings the CUDA libraries and NCCL. For another build,
# name its version and say where pip finds it.
ARG TORCH=torch
ARG PIP_EXTRA_INDEX_URL
ARG PIP_FIND_LINKS
COPY --from=wheel /dist/train.txt /opt/outlast/
RUN pip install --no-cache-dir --compile -r /opt/outlast/train.txt "$TORCH"
# A CUDA torch brings Triton, which builds its launchers with a C compiler.
RUN ! pip show -q triton || command -v gcc || { apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists/*; }
# NCCL loads libibverbs if it is there, and otherwise falls back to TCP without an error.
RUN ! pip show -q triton || ldconfig -p | grep -q libibverbs || ! command -v apt-get || { \
    apt-get update && apt-get install -y --no-install-recommends ibverbs-providers \
    && rm -r /var/lib/apt/lists/*; }
COPY --from=wheel /dist/*.whl /opt/outlast/
RUN pip install --no-cache-dir --compile --no-deps /opt/outlast/*.whl \
    && echo outlast:x:1000:1000::/tmp:/bin/sh >>/etc/passwd
# Some clusters mount the driver in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
USER 1000:1000
CMD ["outlast", "--help"]
