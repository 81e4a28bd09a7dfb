package etcd

import (
	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/muster/muster/internal/api/backup"
)

// Snapshot streams a backup in muster's format, which only muster restores.
func (s *maintenanceService) Snapshot(_ *etcdpb.SnapshotRequest, stream etcdpb.Maintenance_SnapshotServer) error {
	return backup.Fetch(stream.Context(), s.call, func(piece []byte, left int64) error {
		return stream.Send(&etcdpb.SnapshotResponse{Blob: piece, RemainingBytes: uint64(left), Version: clusterVersion})
	})
}
