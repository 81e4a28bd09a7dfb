# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a healthy cluster raises nothing
    interval: 1m
    input_series:
      - {series: 'muster_healthy{job="muster", instance="a"}', values: 1x20}
      - {series: 'up{job="muster", instance="a"}', values: 1x20}
      - {series: 'muster_peer_reachable{job="muster", instance="a", peer="b"}', values: 1x20}
      - {series: 'etcd_server_leader_changes_seen_total{job="muster", instance="a"}', values: 1x20}
      - {series: 'muster_lag_entries{job="muster", instance="a"}', values: 3x20}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="muster", instance="a", le="0.004"}', values: 0+100x20}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="muster", instance="a", le="1.024"}', values: 0+100x20}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="muster", instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", kind="write", le="0.004"}', values: 0+100x20}
      - {series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", kind="write", le="4.096"}', values: 0+100x20}
      - {series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", kind="write", le="+Inf"}', values: 0+100x20}
      - {series: 'muster_alarm{job="muster", instance="a", kind="corrupt"}', values: 0x20}
      - {series: 'muster_alarm{job="muster", instance="a", kind="nospace"}', values: 0x20}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="muster", instance="a"}', values: 10x20}
      - {series: 'etcd_server_quota_backend_bytes{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_snapshots_failed_total{job="muster", instance="a"}', values: 1x20}
      - {series: 'muster_request_errors_total{job="muster", instance="a", code="busy"}', values: 1x20}
      - {series: 'muster_connections_refused_total{job="muster", instance="a"}', values: 1x20}
      - {series: 'muster_connections{job="muster", instance="a"}', values: 10x20}
      - {series: 'muster_connections_limit{job="muster", instance="a"}', values: 100x20}
      - {series: 'process_open_fds{job="muster", instance="a"}', values: 10x20}
      - {series: 'process_max_fds{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_leases{job="muster", instance="a"}', values: 10x20}
      - {series: 'muster_leases_limit{job="muster", instance="a"}', values: 100x20}
      - {series: 'etcd_debugging_mvcc_watcher_total{job="muster", instance="a"}', values: 10x20}
      - {series: 'muster_watchers_limit{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_waits_parked{job="muster", instance="a"}', values: 10x20}
      - {series: 'muster_waits_limit{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_rounds_ended_total{job="muster", instance="a", cause="node_lost"}', values: 1x20}
      - {series: 'muster_rounds_ended_total{job="muster", instance="restarted", cause="node_lost"}', values: 50x9 20x10}
      - {series: 'muster_certificate_expiry_timestamp_seconds{job="muster", instance="a", kind="server"}', values: 9000000x20}
      - {series: 'muster_state_checks_total{job="muster", instance="a", result="incomplete"}', values: 0+1x20}
      - {series: 'muster_state_checks_total{job="muster", instance="a", result="equal"}', values: 0+1x20}
      - {series: 'muster_memory_shedding{job="muster", instance="a"}', values: 0x20}
      - {series: 'muster_connections_dropped_total{job="muster", instance="a"}', values: 1x20}
      - {series: 'muster_memory_used_bytes{job="muster", instance="a"}', values: 10x20}
      - {series: 'muster_memory_limit_bytes{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_nodes{job="muster", instance="a", state="lost"}', values: 0x20}
      - {series: 'up{job="muster-proxy", instance="a"}', values: 1x20}
      - {series: 'muster_proxy_connected{job="muster-proxy", instance="a"}', values: 1x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 15m, exp_samples: []}

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'muster_healthy{job="muster", instance="a"}', values: 0x20}
      - {series: 'up{job="muster", instance="a"}', values: 0x20}
      - {series: 'muster_peer_reachable{job="muster", instance="a", peer="b"}', values: 0x20}
      - {series: 'etcd_server_leader_changes_seen_total{job="muster", instance="a"}', values: 1+1x20}
      - {series: 'muster_lag_entries{job="muster", instance="a"}', values: 5000x20}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="muster", instance="a", le="0.004"}', values: 0x20}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="muster", instance="a", le="1.024"}', values: 0+100x20}
      - {series: 'etcd_disk_wal_fsync_duration_seconds_bucket{job="muster", instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", kind="write", le="0.004"}', values: 0x20}
      - {series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", kind="write", le="4.096"}', values: 0+100x20}
      - {series: 'muster_request_duration_seconds_bucket{job="muster", instance="a", kind="write", le="+Inf"}', values: 0+100x20}
      - {series: 'muster_alarm{job="muster", instance="a", kind="corrupt"}', values: 1x20}
      - {series: 'muster_alarm{job="muster", instance="a", kind="nospace"}', values: 1x20}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="muster", instance="a"}', values: 100x20}
      - {series: 'etcd_server_quota_backend_bytes{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_snapshots_failed_total{job="muster", instance="a"}', values: 1+1x20}
      - {series: 'muster_request_errors_total{job="muster", instance="a", code="busy"}', values: 1+1x20}
      - {series: 'muster_connections_refused_total{job="muster", instance="a"}', values: 1+1x20}
      - {series: 'muster_connections{job="muster", instance="a"}', values: 90x20}
      - {series: 'muster_connections_limit{job="muster", instance="a"}', values: 100x20}
      - {series: 'process_open_fds{job="muster", instance="a"}', values: 90x20}
      - {series: 'process_max_fds{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_leases{job="muster", instance="a"}', values: 90x20}
      - {series: 'muster_leases_limit{job="muster", instance="a"}', values: 100x20}
      - {series: 'etcd_debugging_mvcc_watcher_total{job="muster", instance="a"}', values: 90x20}
      - {series: 'muster_watchers_limit{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_waits_parked{job="muster", instance="a"}', values: 90x20}
      - {series: 'muster_waits_limit{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_rounds_ended_total{job="muster", instance="a", cause="node_lost"}', values: 1+1x20}
      - {series: 'muster_certificate_expiry_timestamp_seconds{job="muster", instance="a", kind="server"}', values: 86400x20}
      - {series: 'muster_state_checks_total{job="muster", instance="a", result="incomplete"}', values: 0+1x20}
      - {series: 'muster_state_checks_total{job="muster", instance="a", result="equal"}', values: 1x20}
      - {series: 'muster_memory_shedding{job="muster", instance="a"}', values: 1x20}
      - {series: 'muster_connections_dropped_total{job="muster", instance="a"}', values: 1+1x20}
      - {series: 'muster_memory_used_bytes{job="muster", instance="a"}', values: 90x20}
      - {series: 'muster_memory_limit_bytes{job="muster", instance="a"}', values: 100x20}
      - {series: 'muster_nodes{job="muster", instance="a", state="lost"}', values: 1x20}
      - {series: 'up{job="muster-proxy", instance="a"}', values: 0x20}
      - {series: 'muster_proxy_connected{job="muster-proxy", instance="a"}', values: 0x20}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="MusterNoQuorum"}', value: 1}
          - {labels: '{alertname="MusterMemberDown"}', value: 1}
          - {labels: '{alertname="MusterMemberCannotServe"}', value: 1}
          - {labels: '{alertname="MusterPeerUnreachable"}', value: 1}
          - {labels: '{alertname="MusterFrequentElections"}', value: 1}
          - {labels: '{alertname="MusterMemberLags"}', value: 1}
          - {labels: '{alertname="MusterSlowDisk"}', value: 1}
          - {labels: '{alertname="MusterSlowRequests"}', value: 1}
          - {labels: '{alertname="MusterCorrupt"}', value: 1}
          - {labels: '{alertname="MusterStoreFull"}', value: 1}
          - {labels: '{alertname="MusterStoreNearlyFull"}', value: 1}
          - {labels: '{alertname="MusterSnapshotsFail"}', value: 1}
          - {labels: '{alertname="MusterRefusesCalls"}', value: 1}
          - {labels: '{alertname="MusterRefusesConnections"}', value: 1}
          - {labels: '{alertname="MusterManyConnections"}', value: 1}
          - {labels: '{alertname="MusterManyOpenFiles"}', value: 1}
          - {labels: '{alertname="MusterManyLeases"}', value: 1}
          - {labels: '{alertname="MusterManyWatches"}', value: 1}
          - {labels: '{alertname="MusterManyWaits"}', value: 1}
          - {labels: '{alertname="MusterRoundsLoseNodes"}', value: 1}
          - {labels: '{alertname="MusterCertificateExpires"}', value: 1}
          - {labels: '{alertname="MusterProxyCutOff"}', value: 1}
          - {labels: '{alertname="MusterStatesNotCompared"}', value: 1}
          - {labels: '{alertname="MusterShortOfMemory"}', value: 1}
          - {labels: '{alertname="MusterShedsLoad"}', value: 1}
          - {labels: '{alertname="MusterDropsConnections"}', value: 1}
          - {labels: '{alertname="MusterNodeLost"}', value: 1}
          - {labels: '{alertname="MusterProxyDown"}', value: 1}
