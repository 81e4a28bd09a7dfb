# Alerts for one cluster, whose members are scraped as the job "muster" and whose proxies as "muster-proxy".
groups:
  - name: muster
    rules:
      - alert: MusterNoQuorum
        expr: max by (job) (muster_healthy{job="muster"}) == 0 or absent(muster_healthy{job="muster"})
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "No member can serve. Run muster status."

      - alert: MusterMemberDown
        expr: up{job="muster"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: MusterMemberCannotServe
        expr: muster_healthy{job="muster"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no leader or makes no progress. Its /readyz says why."

      - alert: MusterPeerUnreachable
        expr: muster_peer_reachable{job="muster"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach member {{ $labels.peer }}."

      - alert: MusterFrequentElections
        expr: increase(etcd_server_leader_changes_seen_total{job="muster"}[15m]) > 4
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has seen many leaders. Look at the disks and the network."

      - alert: MusterMemberLags
        expr: muster_lag_entries{job="muster"} > 1000
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is far behind the leader."

      - alert: MusterSlowDisk
        expr: histogram_quantile(0.99, rate(etcd_disk_wal_fsync_duration_seconds_bucket{job="muster"}[5m])) > 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is slow to sync."

      - alert: MusterSlowRequests
        expr: histogram_quantile(0.99, rate(muster_request_duration_seconds_bucket{job="muster"}[5m])) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }} calls are slow on {{ $labels.instance }}."

      - alert: MusterCorrupt
        expr: max by (job) (muster_alarm{job="muster", kind="corrupt"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "The members' states differ. See Alarms in docs/monitoring.md."

      - alert: MusterStatesNotCompared
        expr: >-
          sum by (job) (increase(muster_state_checks_total{job="muster", result="incomplete"}[1h])) > 2
          unless sum by (job) (increase(muster_state_checks_total{job="muster", result="equal"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Some member keeps reporting no hash of its state, so corruption there would go unseen."

      - alert: MusterStoreFull
        expr: max by (job) (muster_alarm{job="muster", kind="nospace"}) == 1
        labels: {severity: critical}
        annotations:
          summary: "The store refuses to grow. See A full store in docs/monitoring.md."

      - alert: MusterStoreNearlyFull
        expr: max by (job) (etcd_mvcc_db_total_size_in_bytes{job="muster"} / (etcd_server_quota_backend_bytes{job="muster"} > 0)) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The store has used over 80% of its quota."

      - alert: MusterSnapshotsFail
        expr: increase(muster_snapshots_failed_total{job="muster"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot save snapshots, so its log grows. Look at its disk."

      - alert: MusterRefusesCalls
        expr: rate(muster_request_errors_total{job=~"muster|muster-proxy", code=~"busy|too_many"}[2m]) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses calls. Its log names the limit."

      - alert: MusterShortOfMemory
        expr: muster_memory_used_bytes{job=~"muster|muster-proxy"} / muster_memory_limit_bytes > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near the point at which it sheds load. Give it a higher --memory-limit."

      - alert: MusterShedsLoad
        expr: avg_over_time(muster_memory_shedding{job=~"muster|muster-proxy"}[2m]) > 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sheds load to stay within its --memory-limit."

      - alert: MusterDropsConnections
        expr: increase(muster_connections_dropped_total{job=~"muster|muster-proxy"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} closes connections that make it hold too much. Its log names them."

      - alert: MusterRefusesConnections
        expr: increase(muster_connections_refused_total{job=~"muster|muster-proxy"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses connections. Its log names the limit."

      - alert: MusterManyConnections
        expr: muster_connections{job=~"muster|muster-proxy"} / muster_connections_limit{job=~"muster|muster-proxy"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near --max-connections, or what its memory or open-file limit allows."

      - alert: MusterManyOpenFiles
        expr: process_open_fds{job=~"muster|muster-proxy"} / process_max_fds{job=~"muster|muster-proxy"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its open-file limit."

      - alert: MusterManyLeases
        expr: max by (job) (muster_leases{job="muster"} / muster_leases_limit{job="muster"}) > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cluster is near --max-leases."

      - alert: MusterManyWatches
        expr: etcd_debugging_mvcc_watcher_total{job="muster"} / muster_watchers_limit{job="muster"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near --max-watchers."

      - alert: MusterManyWaits
        expr: muster_waits_parked{job="muster"} / muster_waits_limit{job="muster"} > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near --max-waiters."

      # A member that restarts counts old rounds again, as it replays its log.
      - alert: MusterRoundsLoseNodes
        expr: >-
          max by (job) (increase(muster_rounds_ended_total{job="muster", cause="node_lost"}[30m])
          and resets(muster_rounds_ended_total{job="muster", cause="node_lost"}[30m]) == 0) > 5
        labels: {severity: warning}
        annotations:
          summary: "Many rounds have ended for a lost node. Run muster rdzv list."

      - alert: MusterNodeLost
        expr: max by (job) (muster_nodes{job="muster", state="lost"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A node has no agent. Run muster node list, and remove the node if it is gone for good."

      - alert: MusterCertificateExpires
        expr: muster_certificate_expiry_timestamp_seconds{job=~"muster|muster-proxy"} - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.kind }} certificate of {{ $labels.instance }} expires within two weeks."

      - alert: MusterProxyDown
        expr: up{job="muster-proxy"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The proxy {{ $labels.instance }} does not answer."

      - alert: MusterProxyCutOff
        expr: muster_proxy_connected{job="muster-proxy"} == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The proxy {{ $labels.instance }} has no member that can serve, so its clients are stalled."
