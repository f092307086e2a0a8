# Stages: builder (buildkit itself), wheel, export (only the results) and runtime (an example);
# app, bundle and image turn a requirements file and a script into an application's image.
# docs/how-to/ci.md has the arguments and the secrets.
ARG BASE=debian:12-slim

# buildkit's compilers run on x86_64, so on an Arm machine the image is emulated.
FROM --platform=linux/amd64 ${BASE} AS system
COPY docker/with-secrets /usr/local/bin/
RUN --mount=type=secret,id=ca \
    with-secrets apt-get update \
    && with-secrets apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM system AS builder
COPY . /opt/buildkit/source
RUN --mount=type=secret,id=ca --mount=type=secret,id=pip \
    python3 -m venv /opt/buildkit/venv \
    && with-secrets /opt/buildkit/venv/bin/pip install --no-cache-dir /opt/buildkit/source \
    && ln -s /opt/buildkit/venv/bin/buildkit /usr/local/bin/
ENV BUILDKIT_HOME=/var/cache/buildkit
WORKDIR /work

FROM builder AS wheel
ARG RECIPE=xgboost
ARG PROFILE=manylinux_2_17
ARG PYTHON=
ARG COMPUTE=
ARG SOURCE_DATE_EPOCH=
RUN --mount=type=cache,id=buildkit,target=/var/cache/buildkit \
    --mount=type=secret,id=ca --mount=type=secret,id=pip \
    with-secrets buildkit wheel --profile "$PROFILE" ${PYTHON:+--python "$PYTHON"} \
        ${COMPUTE:+--compute "$COMPUTE"} -o /dist -- "$RECIPE"

FROM scratch AS export
COPY --from=wheel /dist/ /

# --build-context app=FOLDER takes the place of this stage.
FROM scratch AS app

FROM builder AS bundle
ARG REQUIREMENTS=requirements.txt
ARG SCRIPT=main.py
ARG INCLUDE=
ARG PROFILE=
ARG PYTHON=
ARG SOURCE_DATE_EPOCH=
RUN --mount=type=bind,from=app,target=/work \
    --mount=type=cache,id=buildkit,target=/var/cache/buildkit \
    --mount=type=secret,id=ca --mount=type=secret,id=pip \
    with-secrets buildkit bundle -r "$REQUIREMENTS" ${SCRIPT:+--script "$SCRIPT"} \
        ${INCLUDE:+--include "$INCLUDE"} ${PROFILE:+--profile "$PROFILE"} \
        ${PYTHON:+--python "$PYTHON"} --as oci -o /dist

FROM scratch AS image
COPY --from=bundle /dist/*.oci.tar /

FROM system AS runtime
ARG RECIPE=xgboost
RUN --mount=type=bind,from=wheel,source=/dist,target=/dist \
    --mount=type=bind,source=recipes,target=/recipes \
    --mount=type=secret,id=ca --mount=type=secret,id=pip \
    python3 -m venv /opt/app \
    && with-secrets /opt/app/bin/pip install --no-cache-dir /dist/*.whl \
    && cp "/recipes/${RECIPE%%==*}/smoke.py" /opt/app/train.py
USER nobody
RUN /opt/app/bin/python /opt/app/train.py
CMD ["/opt/app/bin/python", "/opt/app/train.py"]
