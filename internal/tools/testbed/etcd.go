package testbed

import (
	"context"
	"errors"
	"strings"

	etcd "go.etcd.io/etcd/api/v3/etcdserverpb"

	pb "github.com/muster/muster/proto/muster/v1"
)

// etcdStatus asks a real etcd, and answers in muster's terms.
func (m *Member) etcdStatus(ctx context.Context, hash bool) (*pb.Status, error) {
	conn, err := m.channel()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	maintenance := etcd.NewMaintenanceClient(conn)
	reported, err := maintenance.Status(ctx, &etcd.StatusRequest{})
	if err != nil {
		return nil, err
	}
	status := &pb.Status{
		ClusterId: reported.GetHeader().GetClusterId(), MemberId: reported.GetHeader().GetMemberId(),
		Revision: reported.GetHeader().GetRevision(),
		LeaderId: reported.GetLeader(), Term: reported.GetRaftTerm(), Trouble: strings.Join(reported.GetErrors(), "; "),
		CommitIndex: reported.GetRaftIndex(), AppliedIndex: reported.GetRaftAppliedIndex(),
	}
	if !hash {
		return status, nil
	}
	hashed, err := maintenance.HashKV(ctx, &etcd.HashKVRequest{})
	if err != nil {
		return nil, err
	}
	after, err := maintenance.Status(ctx, &etcd.StatusRequest{})
	if err == nil && after.GetRaftAppliedIndex() != status.GetAppliedIndex() {
		err = errors.New("the state moved while it was hashed")
	}
	status.StateHash = uint64(hashed.GetHash())
	return status, err
}
