# Three members, which clients in the namespace reach at muster:2379. Build the image from the
# Dockerfile, name it below, and then:
#
#   kubectl create secret generic muster-peers --from-literal=secret="$(openssl rand -hex 32)"
#   kubectl apply -f muster.yaml
#
# Clients are let in without TLS or a login until you turn those on: see docs/tls.md and docs/security.md.
# A change of replicas is no change of members. That takes "muster member".
apiVersion: v1
kind: Service
metadata:
  name: muster
spec:
  selector: {app: muster}
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: v1
kind: Service
metadata:
  name: muster-peers
spec:
  clusterIP: None
  # No member is ready until they have found each other by these names.
  publishNotReadyAddresses: true
  selector: {app: muster}
  ports:
    - {name: peer, port: 2380, targetPort: peer}
    - {name: metrics, port: 2381, targetPort: metrics}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: muster
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: muster}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: muster
spec:
  serviceName: muster-peers
  replicas: 3
  # The first would otherwise wait for ever to be ready alone.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: muster}
  template:
    metadata:
      labels: {app: muster}
    spec:
      automountServiceAccountToken: false
      # They would be named MUSTER_*, as muster's own variables are.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: muster}
      containers:
        - name: muster
          image: registry.invalid/muster  # where you pushed it
          args:
            - serve
            - --name=$(POD)
            # Below the mount, whose top may hold lost+found.
            - --data-dir=/var/lib/muster/data
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://$(POD).muster-peers.$(NAMESPACE).svc:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --initial-cluster=muster-0=http://muster-0.muster-peers:2380,muster-1=http://muster-1.muster-peers:2380,muster-2=http://muster-2.muster-peers:2380
            - --initial-cluster-token=muster-$(NAMESPACE)
            - --peer-secret-file=/etc/muster/secret
          env:
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # /livez needs no quorum, so losing one does not restart the members that are left.
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
          resources:
            requests: {cpu: "2", memory: 8Gi}
            # The member stays within this limit, and lets the store take a quarter of it.
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/muster}
            - {name: peer-secret, mountPath: /etc/muster, readOnly: true}
      volumes:
        - name: peer-secret
          secret: {secretName: muster-peers, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
