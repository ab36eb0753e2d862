# Build it in the project's folder: docker build -f samples/deploy/Dockerfile -t voxloom .
FROM python:3.11-slim

ARG EXTRAS=gateway,recognition,turns,whisper
COPY pyproject.toml README.md LICENSE /src/
COPY engine /src/engine
COPY stream /src/stream
COPY tools /src/tools
RUN pip install --no-cache-dir "/src[$EXTRAS]"

RUN useradd --uid 10001 voxloom && install -d -o voxloom /var/cache/voxloom
USER 10001
# The server keeps its key and the machine code for its CPU here, so this has to stay writable.
ENV VOXLOOM_HOME=/var/cache/voxloom HF_HOME=/var/cache/voxloom/huggingface

# The models to fetch and to serve, parted by semicolons. COPY any that do not download.
ARG MODELS=silero-vad
RUN IFS=';' && voxloom models --fetch $MODELS

# With this address it does not start unless it has TLS and a token, or VOXLOOM_INSECURE.
ENV VOXLOOM_MODEL=$MODELS VOXLOOM_HTTP=0.0.0.0:8080
EXPOSE 8080
# This fails when no worker serves, but not when all are full. Add --server if you change `bind`.
HEALTHCHECK --timeout=15s --start-period=2m CMD ["voxloom", "status", "--timeout", "5"]
CMD ["voxloom", "serve"]
