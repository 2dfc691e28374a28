# Untested: this image has never been built. docs/deployment.md has the flags to run it with.
FROM vllm/vllm-openai:v0.36.0 AS vllm

FROM vllm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-dev
COPY . /source
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels /source

FROM vllm
# The image's own vLLM meets the requirement, so only the small dependencies are fetched.
RUN --mount=from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir /wheels/*.whl
ENV HYBRID_MOE_CACHE=/cache/hybrid-moe HF_HOME=/cache/huggingface
VOLUME /cache
