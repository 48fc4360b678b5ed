# The coordinator of a federation. README.md has the steps, and .env.example the settings.
name: fedcl-server

x-container: &container
  image: ${FEDCL_IMAGE:-fedcl:cpu}
  user: ${FEDCL_USER:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Without `create_host_path: false`, Docker would make a missing folder, as root's.
services:
  # The only container that sees the CA's key.
  certs:
    <<: *container
    profiles: [certs]
    entrypoint: [fedcl, certs, /certs]
    network_mode: none
    volumes:
      - {type: bind, source: ./certs, target: /certs, bind: {create_host_path: false}}

  server:
    <<: *container
    env_file: [{path: .env, required: false}] # for a proxy
    entrypoint:
      - fedcl
      - serve
      - /scenario/scenario.yaml
      - --certs=/certs
      - --address=0.0.0.0:9092
      - --out=/runs/${FEDCL_RUN:-run-1}
      - --follow
      - --allow-fixed # A data set that cannot grow is trained once.
    command: ${FEDCL_OPTIONS:-}
    ports: ["${FEDCL_PORT:-9092}:9092"]
    volumes:
      - {type: bind, source: ./certs/server, target: /certs, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./scenario, target: /scenario, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./data, target: /data, bind: {create_host_path: false}}
      - {type: bind, source: ./runs, target: /runs, bind: {create_host_path: false}}
    healthcheck:
      test: [CMD, fedcl, health, --certs=/certs, "--address=localhost:9092"]
      interval: 30s
      timeout: 20s
      start_period: 2m
    # A crash resumes from the checkpoint. There is no limit, since the server may run for years.
    restart: ${FEDCL_RESTART:-on-failure}
    stop_grace_period: 1m # time to write a checkpoint
