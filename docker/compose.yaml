# A producer fills a 1 GiB tensor, and two workers read it with no copy. Each may use 256 MB.
#   docker compose -f docker/compose.yaml up
name: tensorlib

x-confined: &confined
  image: ${TENSORLIB_IMAGE:-tensorlib}
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

x-client: &client
  <<: *confined
  network_mode: none # tensors travel through the volume alone
  mem_limit: 256m
  healthcheck: {disable: true}
  depends_on:
    tensorlib: {condition: service_healthy}

services:
  tensorlib:
    <<: *confined
    build: ..
    pull_policy: build
    restart: unless-stopped
    environment:
      TENSORLIB_CAPACITY: 2GiB
      # The service's own group. A second one needs ACLs on tmpfs, which Docker Desktop may lack.
      TENSORLIB_WRITE_GROUP: "10001"
    mem_limit: 2560m # this container pays for every tensor
    ports: ["127.0.0.1:${TENSORLIB_PORT:-8470}:8470"]
    volumes:
      - tensors:/dev/shm/tensorlib
      - uploads:/tmp # npz, Arrow and Parquet uploads pass through a temporary file

  # A tmpfs volume is emptied when the last container that uses it stops. This one stays, so
  # that the service can restart, or be upgraded, while no worker runs.
  keeper:
    <<: *client
    command: [sleep, infinity]
    init: true
    restart: unless-stopped
    volumes: ["tensors:/dev/shm/tensorlib:ro"]

  producer:
    <<: *client
    command: [python, /demo.py, produce]
    user: "20001:10001"
    volumes: ["tensors:/dev/shm/tensorlib", "./demo.py:/demo.py:ro,z"]

  worker:
    <<: *client
    command: [python, /demo.py, work]
    user: "20002:10001"
    deploy: {replicas: 2}
    volumes: ["tensors:/dev/shm/tensorlib:ro", "./demo.py:/demo.py:ro,z"]

volumes:
  tensors:
    # Up to half of the machine's memory, unless `o` has a size=. Only what is used is taken.
    driver_opts: {type: tmpfs, device: tmpfs, o: mode=1777}
  uploads:
