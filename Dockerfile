# Any image with Python 3.11 or later, and its venv module, will do.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
# For the C extension. Debian's own Python keeps its headers apart. With no compiler the build goes
# on, and the image uses the Python path.
RUN if command -v apt-get; then apt-get update -qq && apt-get install -qq --no-install-recommends \
      gcc libc6-dev $(test -x /usr/bin/python3 && echo libpython3-dev); fi
# The dependencies come first, so that a change to the source does not install them again.
COPY pyproject.toml constraints.txt ./
RUN python3 -m venv /venv \
 && python3 -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > requirements.txt \
 && /venv/bin/pip install --quiet --constraint constraints.txt --requirement requirements.txt
COPY README.md setup.py ./
COPY tensorlib tensorlib
COPY service service
RUN /venv/bin/pip install --quiet --no-deps .

FROM ${BASE}
LABEL org.opencontainers.image.title="tensorlib" \
      org.opencontainers.image.description="Zero-copy tensor sharing between processes"
RUN groupadd --gid 10001 tensorlib \
 && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin tensorlib \
 && install -d -o 10001 -g 10001 -m 700 /var/lib/tensorlib
COPY --from=build /venv /venv
COPY docker/healthcheck.py /venv/healthcheck.py

# Mount the shared volume at /dev/shm/tensorlib. The service must own its store, so that is a
# directory inside it. With no volume the store lands in the container's own /dev/shm.
ENV PATH=/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TENSORLIB_STORE=/dev/shm/tensorlib/store \
    TENSORLIB_HOST=0.0.0.0
# By number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
EXPOSE 8470
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "/venv/healthcheck.py"]
CMD ["tensorlib", "serve"]
