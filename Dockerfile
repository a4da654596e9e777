# docker build -t tsllm:0.3.0 .
# docker run -p 8000:8000 -e TSLLM_API_KEY -v "$PWD/model_store:/models:ro" tsllm:0.3.0 serve /models/llm.mar

FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ make
# PyPI's torch brings CUDA and several gigabytes. For a smaller image, name one of PyTorch's CPU indexes.
ARG TORCH_INDEX=""
WORKDIR /source
COPY constraints.txt .
# Such an index lacks the pinned versions of what torch needs, so those come from PyPI in the next step.
RUN python -m venv /opt/tsllm \
 && /opt/tsllm/bin/pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--index-url $TORCH_INDEX --no-deps} torch
COPY . .
RUN /opt/tsllm/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim-bookworm
# Triton compiles its launchers with a C compiler.
RUN apt-get update && apt-get install -y --no-install-recommends openjdk-17-jre-headless gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/* && useradd --uid 1000 --home-dir /tmp tsllm
COPY --from=build /opt/tsllm /opt/tsllm
ENV PATH=/opt/tsllm/bin:$PATH HOME=/tmp TSLLM_HOST=0.0.0.0
# SageMaker expects root: build with --build-arg RUN_AS=0 for it.
ARG RUN_AS=1000
USER $RUN_AS
WORKDIR /tmp
EXPOSE 8000
ENTRYPOINT ["tsllm"]
CMD ["serve"]
