# Three members on one machine:
#
#   docker compose up --build --wait
#   export MUSTER_ENDPOINTS=127.0.0.1:2379,127.0.0.1:22379,127.0.0.1:32379
#
# Nothing is authenticated, so the client ports are published on loopback alone.
name: muster

x-member: &member
  build: .
  command: [serve]
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  healthcheck:
    test: [CMD, muster, status, --endpoints, "127.0.0.1:2379", --timeout, 2s]
    interval: 5s
    timeout: 5s
    retries: 3
    start_period: 30s

x-cluster: &cluster
  ETCD_DATA_DIR: /var/lib/muster
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_INITIAL_CLUSTER: muster1=http://muster1:2380,muster2=http://muster2:2380,muster3=http://muster3:2380
  ETCD_INITIAL_CLUSTER_TOKEN: muster-compose

services:
  muster1:
    <<: *member
    hostname: muster1
    environment:
      <<: *cluster
      ETCD_NAME: muster1
      ETCD_ADVERTISE_CLIENT_URLS: http://muster1:2379
    ports: ["127.0.0.1:2379:2379"]
    volumes: ["muster1:/var/lib/muster"]

  muster2:
    <<: *member
    hostname: muster2
    environment:
      <<: *cluster
      ETCD_NAME: muster2
      ETCD_ADVERTISE_CLIENT_URLS: http://muster2:2379
    ports: ["127.0.0.1:22379:2379"]
    volumes: ["muster2:/var/lib/muster"]

  muster3:
    <<: *member
    hostname: muster3
    environment:
      <<: *cluster
      ETCD_NAME: muster3
      ETCD_ADVERTISE_CLIENT_URLS: http://muster3:2379
    ports: ["127.0.0.1:32379:2379"]
    volumes: ["muster3:/var/lib/muster"]

volumes:
  muster1:
  muster2:
  muster3:
