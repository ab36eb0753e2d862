name: voxloom
services:
  voxloom:
    build:
      context: ../..
      dockerfile: samples/deploy/Dockerfile
      args:
        MODELS: silero-vad;whisper:base
    environment:
      VOXLOOM_TOKEN: ${VOXLOOM_TOKEN:?set it to a long random text}
      # Plain HTTP may leave the container, since the ports are only on the host's loopback.
      VOXLOOM_INSECURE: "true"
      VOXLOOM_METRICS: 0.0.0.0:9100
      VOXLOOM_DRAIN_TIMEOUT: "600"
    ports:
      - 127.0.0.1:${HTTP_PORT:-8080}:8080
      - 127.0.0.1:${METRICS_PORT:-9100}:9100
    stop_grace_period: 630s # the drain timeout and 30 s
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
