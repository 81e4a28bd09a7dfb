package membership

import (
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const retryPause = 250 * time.Millisecond

// do makes a call that is safe to repeat, as all of a node's are. The client
// holds calls through an outage, but a long one can outlast its exactly-once session.
func (n *Node) do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	return repeat(ctx, func() (*pb.Response, error) { return n.cfg.Client.Do(ctx, req) })
}

func repeat[T any](ctx context.Context, call func() (T, error)) (T, error) {
	for {
		result, err := call()
		if code := pb.AsError(err).GetCode(); code != pb.Code_CODE_SESSION_EXPIRED && code != pb.Code_CODE_RESULT_LOST {
			return result, err
		}
		if !wake.After(ctx, retryPause) {
			return result, ctx.Err()
		}
	}
}

// update makes a call that returns the node's view.
func (n *Node) update(ctx context.Context, req *pb.Request) error {
	resp, err := n.do(ctx, req)
	if err == nil {
		n.view = resp.GetRendezvous().GetView()
		n.joined.Store(true)
	}
	return err
}

func runNotFound(err error) bool { return pb.AsError(err).GetCode() == pb.Code_CODE_NOT_FOUND }

// await waits until the view has changed, the lease is lost, or interrupt closes.
func (n *Node) await(ctx context.Context, interrupt <-chan struct{}) error {
	wait, cancel := context.WithCancel(ctx)
	defer cancel()
	lost := n.keeper.Lost()
	if n.keeper.Err() != nil && !n.leaseLost() {
		lost = nil
	}
	go func() {
		select {
		case <-lost:
		case <-interrupt:
		case <-wait.Done():
		}
		cancel()
	}()
	err := n.update(wait, ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_AwaitView{
		AwaitView: &pb.AwaitView{Ref: n.view.GetRef(), AfterEpoch: n.view.GetEpoch()},
	}}))
	if wait.Err() != nil {
		return ctx.Err()
	}
	return err
}

func (n *Node) report(ctx context.Context, report *pb.ReportRound) error {
	report = proto.CloneOf(report)
	report.Ref = n.view.GetRef()
	command := &pb.RendezvousCommand{Command: &pb.RendezvousCommand_Report{Report: report}}
	err := n.update(ctx, ops.RendezvousCommand(command))
	if err == nil && n.view.GetState() != pb.RunState_RUN_STATE_RUNNING {
		n.answered = report.GetRound()
	}
	return err
}

// join offers the node for the next round, with a fresh health check and port.
func (n *Node) join(ctx context.Context) error {
	if err := n.locate(ctx); err != nil {
		return err
	}
	n.unfit = ""
	if n.cfg.HealthCheck != nil {
		if err := n.askToWait(ctx); err != nil {
			return err
		}
		if err := n.cfg.HealthCheck(ctx); err != nil {
			n.unfit = clip(err.Error(), maxReasonBytes)
		}
	}
	// The last port may have served as the address of a round that ended before this
	// node heard of it. In any other role, a round may be forming with it just now.
	if old := n.listener; old != nil && n.view.GetRole() == pb.NodeRole_NODE_ROLE_AWAY {
		n.listener = nil
		defer old.Close()
	}
	if err := n.listen(ctx); err != nil {
		return err
	}
	return n.sendJoin(ctx, false)
}

// askToWait asks the next round to wait for this node. It first waits for the run to leave ENDING.
func (n *Node) askToWait(ctx context.Context) (err error) {
	for err == nil && !n.leaseLost() {
		switch state := n.view.GetState(); {
		case state == pb.RunState_RUN_STATE_ENDING:
			err = n.await(ctx, nil)
		case state <= pb.RunState_RUN_STATE_RUNNING && n.view.GetRole() == pb.NodeRole_NODE_ROLE_AWAY:
			return n.sendJoin(ctx, true)
		default:
			return nil
		}
	}
	return err
}

// sendJoin joins under the node's lease, or a new one if that is lost.
func (n *Node) sendJoin(ctx context.Context, leaseOnly bool) error {
	for {
		if n.leaseLost() {
			n.dropLease()
			lease, err := repeat(ctx, func() (client.LeaseID, error) { return n.cfg.Client.Grant(ctx, n.cfg.TTL) })
			if err != nil {
				return err
			}
			n.lease = lease
			n.keeper = n.cfg.Client.KeepAlive(n.life, n.lease)
			n.publishHost(ctx)
		}
		send := func(keepStore bool) error {
			join := &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
				Id: n.cfg.RunID, Settings: n.settings(), Offer: n.offer, Lease: int64(n.lease),
				Ref: n.view.GetRef(), Unfit: n.unfit, LeaseOnly: leaseOnly, KeepStore: keepStore,
			}}
			return n.update(ctx, ops.RendezvousCommand(&pb.RendezvousCommand{Command: join}))
		}
		err := send(true)
		if pb.AsError(err).GetCode() == pb.Code_CODE_CONFLICT {
			err = send(false) // the cluster may be at version 1; any other conflict is returned again
		}
		if !errors.Is(err, client.ErrLeaseNotFound) {
			return err
		}
		n.dropLease()
	}
}

func (n *Node) settings() *pb.RunSettings {
	return &pb.RunSettings{
		MinNodes:      uint32(n.cfg.MinNodes),
		MaxNodes:      uint32(n.cfg.MaxNodes),
		NodeMultiple:  uint32(n.cfg.NodeMultiple),
		MaxRestarts:   uint32(n.cfg.MaxRestarts),
		LocalStore:    n.cfg.LocalStore,
		Loopback:      n.cfg.Address.IsLoopback(),
		LastCallMs:    n.cfg.LastCall.Milliseconds(),
		JoinTimeoutMs: n.cfg.JoinTimeout.Milliseconds(),
	}
}

// leaseLost is also true before the first lease. A keeper that ended because the launcher's token expired
// does not count: the job treats that as an outage, which stops no rank.
func (n *Node) leaseLost() bool {
	return n.keeper == nil || errors.Is(n.keeper.Err(), client.ErrLeaseNotFound)
}

func (n *Node) dropLease() {
	if n.keeper == nil {
		return
	}
	n.keeper.Stop()
	if !n.leaseLost() {
		ctx, cancel := awake.WithTimeout(context.Background(), leaveTimeout)
		defer cancel()
		_ = n.cfg.Client.Revoke(ctx, n.lease) // or else it expires
	}
	n.keeper = nil
}
