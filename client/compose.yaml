# One site of a federation. README.md has the steps, and .env.example the settings.
name: fedcl-client

x-container: &container
  image: ${FEDCL_IMAGE:-fedcl:cpu}
  user: ${FEDCL_USER:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Makes this site's key, and a request for the server's operator to sign.
  request:
    <<: *container
    profiles: [request]
    entrypoint: [fedcl, certs, /certs, "--request=${FEDCL_CLIENT:-0}"]
    network_mode: none
    volumes:
      - {type: bind, source: ./certs, target: /certs, bind: {create_host_path: false}}

  client:
    <<: *container
    env_file: [{path: .env, required: false}] # for a proxy
    entrypoint:
      - fedcl
      - join
      - /scenario/scenario.yaml
      - --certs=/certs
      - --address=${FEDCL_SERVER:-server:9092}
      - --state=/state/${FEDCL_RUN:-run-1}
      - --follow
      - --allow-fixed # A data set that cannot grow is trained once.
    command: --client "${FEDCL_CLIENT:-0}" ${FEDCL_OPTIONS:-}
    # Without `create_host_path: false`, Docker would make a missing folder, as root's.
    volumes:
      - {type: bind, source: ./certs, target: /certs, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./scenario, target: /scenario, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./data, target: /data, bind: {create_host_path: false}}
      - {type: bind, source: ./state, target: /state, bind: {create_host_path: false}}
    # A site listens on no port. It is healthy while its certificate gets an answer from the server.
    healthcheck:
      test: [CMD, fedcl, health, --certs=/certs, "--address=${FEDCL_SERVER:-server:9092}"]
      interval: 30s
      timeout: 20s
      start_period: 2m
    # A crash resumes from the saved state. There is no limit, since the site may run for years.
    restart: ${FEDCL_RESTART:-on-failure}
    stop_grace_period: 1m
