package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/disk"
	"github.com/muster/muster/transport"
)

// health knows whether the member can serve, and says why not: it has failed, is stopping, is corrupt or has no quorum.
type health struct {
	node      *consensus.Node
	machine   *fsm.Machine
	limiter   *limiter
	proposals *proposalQueue
	logger    hclog.Logger

	// running ends when the member stops, and leaving when clients should go elsewhere.
	running, leaving context.Context
	leave            context.CancelFunc
	failure          atomic.Pointer[error]
	failed           chan error
	// corrupt is what clients are told while an alarm names this member.
	corrupt atomic.Pointer[pb.Error]
}

func newHealth(running context.Context, logger hclog.Logger) *health {
	h := &health{running: running, logger: logger, failed: make(chan error, 1)}
	h.leaving, h.leave = context.WithCancel(running)
	return h
}

// Health is cheap enough to ask for every ping.
func (s *Server) Health() *pb.Health {
	cluster, member, term := s.Identity()
	return &pb.Health{ClusterId: cluster, MemberId: member, Term: term, Trouble: s.health.trouble()}
}

// Identity names the cluster, this member and its term.
func (s *Server) Identity() (cluster, member, term uint64) {
	return s.node.ClusterID(), s.node.Self().ID, s.node.Term()
}

// Leaving is closed once clients should move to another member.
func (s *Server) Leaving() <-chan struct{} { return s.health.leaving.Done() }

// Failed yields once if the member cannot go on, after which it should be closed.
func (s *Server) Failed() <-chan error { return s.health.failed }

func (h *health) name() string { return h.node.Self().Name }

func (h *health) fail(err error) {
	if h.failure.CompareAndSwap(nil, &err) {
		h.leave()
		h.failed <- err
	}
}

func (h *health) err() error {
	if cause := h.failure.Load(); cause != nil {
		return *cause
	}
	return nil
}

func (h *health) trouble() string {
	if err := h.err(); err != nil {
		return fmt.Sprintf("member %s has failed: %v", h.name(), err)
	}
	if h.leaving.Err() != nil {
		return fmt.Sprintf("member %s is shutting down", h.name())
	}
	if refusal := h.corrupt.Load(); refusal != nil {
		return refusal.GetMessage()
	}
	return h.noQuorum().GetMessage()
}

// noQuorum is nil while the member makes progress.
func (h *health) noQuorum() *pb.Error {
	_, stalledSince := h.proposals.backlog()
	if trouble := h.node.Trouble(stalledSince); trouble != "" {
		return &pb.Error{Code: pb.Code_CODE_NO_QUORUM, Message: trouble}
	}
	return nil
}

// interrupted is the error of a call that has changed nothing, and whose ctx has ended.
func (h *health) interrupted(ctx context.Context) error {
	if h.running.Err() != nil {
		return pb.Errorf(pb.Code_CODE_CLOSED, "member %s has shut down", h.name())
	}
	return backend.Interrupted(ctx, h.noQuorum(), false)
}

// explainExpulsion tells the operator what to do about a cause from consensus.Callbacks.Expelled.
func explainExpulsion(cause error, self consensus.Member, dataDir string) error {
	switch {
	case errors.Is(cause, transport.ErrOtherDataDir):
		return permanent(errWiped(self.Name))
	case errors.Is(cause, transport.ErrRemoved):
		return permanent(fmt.Errorf("member %s (%016x) was removed from the cluster. "+
			"To bring this host back, delete %s and run 'muster member add'", self.Name, self.ID, dataDir))
	default:
		return permanent(fmt.Errorf("data directory %s: it is an old copy, or has lost writes: %w. "+
			"If --data-dir is wrong, put that right. Otherwise %s", dataDir, cause, howToReplace(self.Name)))
	}
}

func errWiped(name string) error {
	return fmt.Errorf("member %s has run before with another data directory, and without it cannot take part under "+
		"its old identity. If --data-dir is wrong or not mounted, put that right. If the data is lost, %s",
		name, howToReplace(name))
}

func howToReplace(name string) string {
	return fmt.Sprintf("run 'muster member remove %[1]s' and 'muster member add %[1]s', "+
		"and start it on an empty directory with --initial-cluster-state=existing", name)
}

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// permanent marks a failure that lasts until an operator acts. The message stays as it is.
func permanent(err error) error { return permanentError{err} }

// IsPermanent reports whether a member that failed with err, from [Start] or [Server.Failed], would fail in the
// same way after every restart. It is false when in doubt, since a needless restart does less harm than a missed one.
func IsPermanent(err error) bool {
	_, marked := errors.AsType[permanentError](err)
	return marked || errors.Is(err, disk.ErrDamaged) || errors.Is(err, disk.ErrNewerFormat) ||
		errors.Is(err, disk.ErrOtherLogStore) || errors.Is(err, disk.ErrEtcdData)
}

// Alarms returns those in force, as far as this member has applied the log.
func (s *Server) Alarms() []*pb.Alarm { return s.health.alarms() }

func (h *health) alarms() []*pb.Alarm {
	return append(slices.Clip(h.machine.Alarms()), h.limiter.spaceAlarms(h.node.Self().ID)...)
}

// reloadAlarms follows each change to the machine's alarms.
func (h *health) reloadAlarms() {
	var refusal *pb.Error
	if slices.ContainsFunc(h.machine.Alarms(), func(a *pb.Alarm) bool { return a.GetMemberId() == h.node.Self().ID }) {
		refusal = pb.Errorf(pb.Code_CODE_CORRUPT,
			`member %s serves no clients while it has a CORRUPT alarm; see "Alarms" in docs/monitoring.md`, h.name())
	}
	h.corrupt.Store(refusal)
}

// refuseIfCorrupt lets through only what shows or clears the alarm. The member goes on voting, since its log is intact.
func (h *health) refuseIfCorrupt(req *pb.Request) *pb.Error {
	refusal := h.corrupt.Load()
	if refusal == nil || req == nil || request.ConcernsAlarms(req) {
		return nil
	}
	return refusal
}

// watchAlarms logs them as they come and go. It also has a corrupt leader, which would pass its state on in
// snapshots, transfer its leadership, unless the next leader could be corrupt too and transfer it back.
func (h *health) watchAlarms(ctx context.Context) {
	var known []string
	for wake.After(ctx, time.Second) {
		var current []string
		for _, alarm := range h.alarms() {
			name := fmt.Sprintf("%s/%x", alarm.Word(), alarm.GetMemberId())
			if current = append(current, name); !slices.Contains(known, name) {
				h.logger.Error("alarm raised", "alarm", name, "detail", alarm.GetDetail())
			}
		}
		for _, name := range known {
			if !slices.Contains(current, name) {
				h.logger.Info("alarm cleared", "alarm", name)
			}
		}
		known = current
		if h.corrupt.Load() != nil && h.node.Leadership().Local && len(h.machine.Alarms()) == 1 {
			transfer, cancel := context.WithTimeout(ctx, consensus.TransferTimeout)
			h.node.TransferLeadership(transfer)
			cancel()
		}
	}
}
