package proxy

import (
	"context"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

// confinement keeps all callers within a prefix, whether or not access control is on. The underlying client already
// scopes keys and watches. Other requests concern the whole cluster, and are rejected unless Do lists them.
type confinement struct {
	backend.Backend
	prefix string
	// cluster is Backend without the prefix. It may be nil.
	cluster backend.Backend
}

// confine wraps store in a confinement, if the proxy has a prefix.
func (cfg Config) confine(store backend.Backend) backend.Backend {
	if cfg.Store.Prefix() == "" {
		return store
	}
	c := confinement{Backend: store, prefix: cfg.Store.Prefix()}
	if cfg.Cluster != nil {
		c.cluster = Config{Store: cfg.Cluster, LendIdentity: cfg.LendIdentity}.relay()
	}
	return c
}

func (c confinement) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	switch body := req.GetBody().(type) {
	case *pb.Request_Wait, *pb.Request_Login:
		return c.Backend.Do(ctx, req)
	case *pb.Request_Txn:
		checked, err := c.checkAttachments(ctx, req)
		if err != nil {
			return nil, err
		}
		return c.Backend.Do(ctx, checked)
	case *pb.Request_LeaseGrant:
		return c.grant(ctx, req)
	case *pb.Request_LeaseRenew:
		return c.renew(ctx, req)
	case *pb.Request_LeaseRevoke:
		return c.revoke(ctx, req)
	case *pb.Request_LeaseGet:
		return c.getLease(ctx, req)
	case *pb.Request_ListLeases:
		return c.listLeases(ctx, req)
	case *pb.Request_GetStatus:
		if !body.GetStatus.GetHash() {
			return c.status(ctx, req)
		}
	case *pb.Request_AuthQuery:
		if body.AuthQuery.GetQuery() == nil { // only whether access control is on
			return c.Backend.Do(ctx, req)
		}
		if body.AuthQuery.GetCheck().GetKind() == pb.Permission_KIND_JOBS {
			return c.useJobs(ctx, req)
		}
	case *pb.Request_JobCommand:
		if body.JobCommand.GetSubmit() != nil || body.JobCommand.GetStop() != nil {
			return c.useJobs(ctx, req)
		}
	case *pb.Request_JobQuery:
		if body.JobQuery.GetGetJob() != nil || body.JobQuery.GetListNodes() != nil {
			return c.useJobs(ctx, req)
		}
	}
	return nil, denied(c.prefix, "this call concerns the whole cluster; ask a member")
}

// Start keeps the order of writes by finishing each before it returns.
func (c confinement) Start(ctx context.Context, req *pb.Request) func() (*pb.Response, error) {
	if err := request.ValidateWrite(req); err != nil {
		return backend.Failed(err)
	}
	resp, err := c.Do(ctx, req)
	return func() (*pb.Response, error) { return resp, err }
}

func denied(prefix, format string, args ...any) error {
	return pb.Errorf(pb.Code_CODE_PERMISSION_DENIED,
		"permission denied: this proxy serves only the prefix %q, and "+format, append([]any{prefix}, args...)...)
}

// status returns only the fields that a client needs to tell whether the store can serve it.
func (c confinement) status(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	resp, err := c.Backend.Do(ctx, req)
	if err != nil {
		return nil, err
	}
	all := resp.GetStatus()
	return &pb.Response{Revision: resp.GetRevision(), Status: &pb.Status{
		ClusterId: all.GetClusterId(), MemberId: all.GetMemberId(), LeaderId: all.GetLeaderId(), Term: all.GetTerm(),
		CommitIndex: all.GetCommitIndex(), AppliedIndex: all.GetAppliedIndex(), Revision: all.GetRevision(),
		UsedBytes: all.GetUsedBytes(), QuotaBytes: all.GetQuotaBytes(), Trouble: all.GetTrouble(),
		Alarms: lists.Map(all.GetAlarms(), func(a *pb.Alarm) *pb.Alarm {
			return &pb.Alarm{Kind: a.GetKind(), MemberId: a.GetMemberId()}
		}),
	}}, nil
}

// useJobs runs a job request as a confined caller, which limits even root to the teams that it was granted by name.
func (c confinement) useJobs(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if err := checkJobsHaveOwners(ctx, c.Backend, c.prefix); err != nil {
		return nil, err
	}
	req = backend.Envelope(req)
	req.Confined = true
	return c.Backend.Do(ctx, req)
}

// checkJobsHaveOwners rejects job requests while access control is off. Jobs are not under any prefix, so only a
// permission can show that a team's jobs belong to the caller.
func checkJobsHaveOwners(ctx context.Context, store backend.Backend, prefix string) error {
	enabled, err := auth.Enabled(ctx, store)
	if err == nil && !enabled {
		return denied(prefix, "jobs lie below no prefix; turn access control on, or use a proxy without --prefix")
	}
	return err
}
