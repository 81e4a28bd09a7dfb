package member

import (
	"context"
	"fmt"
	"net"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/origin"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

// Loopback keeps out other hosts, but not this machine's other users. This file
// keeps those from posing as a member, and from running code through an agent.

// guardLoopback gives the peer ports that have no other guard to this user alone.
// It reports whether the client port needs a jobGuard.
func (cfg *Config) guardLoopback() (guardJobs bool, _ error) {
	guardPeers := !cfg.Server.PeerGuard.Authenticates() && !cfg.Security.AllowOpenPeerPort
	guardJobs = !cfg.Server.GuardsJobs && !cfg.Security.AllowOpenJobs && !cfg.Security.OwnerOnly
	if open := cfg.offLoopback(); open != nil && cfg.Security.OwnerOnly {
		return false,
			fmt.Errorf("--owner-only needs loopback addresses, since other hosts do not say who calls; this member "+
				"listens on %s", open[0])
	}
	if err := origin.CanCheckUsers(); err != nil && cfg.Security.OwnerOnly {
		return false, fmt.Errorf("--owner-only: %w; leave it out, and turn on access control", err)
	} else if err != nil {
		peersOnLoopback := len(clientport.OffLoopback(cfg.Server.PeerListeners...)) < len(cfg.Server.PeerListeners)
		if guardJobs || (guardPeers && peersOnLoopback) {
			cfg.Server.Logger.Warn("INSECURE: " + err.Error() + "; turn on access control, and " + guardAdvice)
		}
		return false, nil
	}
	refusals := certs.NewRefusalLog(cfg.Server.Logger.Named("peer-port"))
	for i, listener := range cfg.Server.PeerListeners {
		if guardPeers && clientport.OffLoopback(listener) == nil {
			cfg.Server.PeerListeners[i] = origin.WithoutOtherUsers(listener, func(conn net.Conn, cause error) {
				refusals.Note(conn.RemoteAddr(),
					fmt.Errorf("%w; to run members as different users, %s", cause, guardAdvice))
				_ = conn.Close()
			})
		}
	}
	return guardJobs, nil
}

// jobGuard is the server as the front ends see it. While access control is off,
// it refuses other users the writes that could run code. Their other keys are
// their own affair, as they are on etcd.
type jobGuard struct {
	*server.Server
	// accessControlled is nil where nobody is to be refused.
	accessControlled func(context.Context) (bool, error)
}

func (g jobGuard) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if refusal := g.check(ctx, req); refusal != nil {
		return nil, refusal
	}
	return g.Server.Do(ctx, req)
}

func (g jobGuard) Start(ctx context.Context, req *pb.Request) (wait func() (*pb.Response, error)) {
	if refusal := g.check(ctx, req); refusal != nil {
		return backend.Failed(refusal)
	}
	return g.Server.Start(ctx, req)
}

// Relay blocks only for another user's call on a member that takes access control to be off.
func (g jobGuard) Relay(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	switch refusal := g.check(ctx, call.GetRequest()); {
	case refusal == nil:
		g.Server.Relay(ctx, call, reply)
	case refusal.GetCode() != pb.Code_CODE_PERMISSION_DENIED:
		go reply(session.Retry(false, refusal.GetMessage()))
	default:
		g.Refuse(ctx, call, refusal, reply)
	}
}

func (g jobGuard) check(ctx context.Context, req *pb.Request) *pb.Error {
	if g.accessControlled == nil || g.AuthEnabled() {
		return nil
	}
	return clientport.CheckJobs(ctx, req, "member", g.accessControlled)
}
