# A whole federation on one machine, from the services of server/ and client/. See docs/docker.md.
#   docker compose up                     certificates, a server and three clients
#   docker compose run --rm flower-run    flower-app/ on a SuperLink and two SuperNodes
name: fedcl

x-build: &build {context: ., dockerfile: docker/Dockerfile}

x-client: &client
  extends: {file: client/compose.yaml, service: client}
  build: *build
  environment: &one-thread {OMP_NUM_THREADS: "${OMP_NUM_THREADS:-1}"} # they share the cores
  depends_on:
    certs: {condition: service_completed_successfully}
    # Not `service_healthy`: clients retry, and the server of a finished run exits at once.
    server: {condition: service_started}

x-flower: &flower
  profiles: [flower]
  build: *build
  networks: [flower]
  init: true # Flower starts a process for each message, and someone has to reap them
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment:
    <<: *one-thread
    FLWR_HOME: /tmp
    FLWR_TELEMETRY_ENABLED: "0"
    FLWR_DISABLE_UPDATE_CHECK: "1"

x-supernode: &supernode
  <<: *flower
  entrypoint: [flower-supernode, --insecure, "--superlink=superlink:8000", --port=9094]
  depends_on:
    superlink: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9094/health')"]
    interval: 10s
    start_period: 2m

# `!reset` drops what suits an operator's own machine: a ready image, their uid and an open port.
services:
  certs:
    extends: {file: server/compose.yaml, service: certs}
    build: *build
    image: !reset null
    user: !reset null
    profiles: !reset []
    command: --clients 3 --host server
    volumes: ["certs:/certs"]

  server:
    extends: {file: server/compose.yaml, service: server}
    build: *build
    image: !reset null
    user: !reset null
    ports: !reset []
    environment: *one-thread
    depends_on:
      certs: {condition: service_completed_successfully}
    volumes:
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: server, nocopy: true}}
      - runs:/runs

  client-0:
    <<: *client
    image: !reset null
    user: !reset null
    command: --client 0
    volumes:
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: clients/0, nocopy: true}}
      - ./server/scenario:/scenario:ro
      - data-0:/data
      - state-0:/state

  client-1:
    <<: *client
    image: !reset null
    user: !reset null
    command: --client 1
    volumes:
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: clients/1, nocopy: true}}
      - ./server/scenario:/scenario:ro
      - data-1:/data
      - state-1:/state

  client-2:
    <<: *client
    image: !reset null
    user: !reset null
    command: --client 2
    volumes:
      - {type: volume, source: certs, target: /certs, read_only: true, volume: {subpath: clients/2, nocopy: true}}
      - ./server/scenario:/scenario:ro
      - data-2:/data
      - state-2:/state

  superlink:
    <<: *flower
    entrypoint: [flower-superlink, --insecure, --host=0.0.0.0, --port=8000]
    command: [--disable-runtime-dependency-installation]
    volumes: ["flower-runs:/runs"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 10s
      start_period: 2m

  supernode-0:
    <<: *supernode
    command: [--node-config, 'client=0 state="/state/${FEDCL_RUN:-run-1}"']
    volumes: ["flower-state-0:/state"]

  supernode-1:
    <<: *supernode
    command: [--node-config, 'client=1 state="/state/${FEDCL_RUN:-run-1}"']
    volumes: ["flower-state-1:/state"]

  flower-run:
    <<: *flower
    entrypoint: [flwr, run, /app, compose, --stream]
    command: [--run-config, 'out="${FEDCL_RUN:-run-1}"'] # in the SuperLink's working folder, /runs
    volumes: ["./flower-app:/app:ro"]
    configs: [{source: flower, target: /tmp/config.toml}]
    depends_on:
      supernode-0: {condition: service_healthy}
      supernode-1: {condition: service_healthy}

configs:
  flower:
    content: |
      [superlink.compose]
      address = "superlink:8000"
      insecure = true

networks:
  # Whoever reaches a SuperLink can run code on every node, so nothing leads in or out.
  flower: {internal: true}

volumes:
  certs:
  runs:
  data-0:
  data-1:
  data-2:
  state-0:
  state-1:
  state-2:
  flower-runs:
  flower-state-0:
  flower-state-1:
