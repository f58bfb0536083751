# A virtualenv's shell. run.sh mounts /opt/python, /opt/venv/lib and /opt/source/*.
ARG BASE
FROM ${BASE}
ARG PYTHON
RUN mkdir -p /opt/venv/bin \
    && ln -s /opt/python/bin/${PYTHON} /opt/venv/bin/python \
    && printf 'home = /opt/python/bin\ninclude-system-site-packages = false\n' >/opt/venv/pyvenv.cfg
ENV PATH=/opt/venv/bin:$PATH \
    LD_LIBRARY_PATH=/opt/python/lib \
    PYTHONPATH=/opt/source/cli:/opt/source/crds:/opt/source/observability:/opt/source/operator:/opt/source/workloads \
    PYTHONUNBUFFERED=1
USER 1000:1000
