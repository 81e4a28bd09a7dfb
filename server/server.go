// Package server is one member of a muster cluster, without its client port: front ends call it. It is not a public
// API, and changes without notice.
//
// [Start] wires the parts together. Each is a type in a file of its own, and Raft is in package consensus.
//
//	writes.go, reads.go, watch.go  the calls of a [Server]
//	proposals.go                   proposalQueue: batches this member's writes and forwards them to the leader
//	leader.go                      leader: merges all members' batches into log entries
//	apply.go                       applier: applies the entries, and tells the other parts
//	access.go                      access: who is calling, and what of a call may enter the log
//	health.go                      health: whether the member can serve
//	directory.go, membership.go    directory: how the members appear to clients; membership: changing them
//	limits.go                      limiter: the quota, and shedding load
//	the rest                       status, state checks, the job scheduler, backups and jobs' files
package server

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/disk"
	"github.com/muster/muster/server/jobfiles"
	"github.com/muster/muster/server/jobfiles/codestore"
	"github.com/muster/muster/server/watch"
)

var _ backend.Backend = (*Server)(nil)

// Server is a running member.
type Server struct {
	*fileService

	config    Config
	disk      *disk.Store
	node      *consensus.Node
	machine   *fsm.Machine
	hub       *watch.Hub
	passwords *auth.Verifier
	// writer is the session that the member lends to callers without one.
	writer *session.Writer
	hold   atomic.Pointer[hold]

	metrics   *metrics
	limiter   *limiter
	proposals *proposalQueue
	leader    *leader
	access    *access
	health    *health
	directory *directory
	checker   *stateChecker
	backups   *backups

	// ctx ends when the member stops.
	ctx        context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup
	close      func() error
}

// Start opens the data directory and joins the cluster. It does not wait for a quorum: calls are held until there is
// one. ctx ends only a new member's wait to be told who it is.
func Start(ctx context.Context, config Config) (*Server, error) {
	s := &Server{config: config.withDefaults(), machine: fsm.New(), passwords: auth.NewVerifier()}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.close = sync.OnceValue(s.shutDown)
	if err := s.open(ctx); err != nil {
		for _, listener := range config.PeerListeners {
			_ = listener.Close()
		}
		return nil, errors.Join(err, s.release())
	}
	return s, nil
}

func (s *Server) open(ctx context.Context) error {
	config := &s.config
	identity, err := config.identity()
	if err != nil {
		return permanent(err)
	}
	s.metrics = newMetrics(config)
	options := disk.Options{
		Dir: config.DataDir, LogStore: config.LogStore, Identity: identity, Logger: config.Logger,
		Faults: config.DiskFaults, Appended: func(took time.Duration) { s.metrics.syncSeconds.Observe(took.Seconds()) },
	}
	if config.Existing {
		options.Join = func() (disk.Identity, error) { return join(ctx, config.consensus(nil), identity) }
	}
	if s.disk, err = disk.Open(options); err != nil {
		return err
	}
	code, err := codestore.Open(filepath.Join(config.DataDir, codeDir), config.CodeStoreBytes)
	if err != nil {
		return err
	}
	s.health = newHealth(s.ctx, config.Logger)
	if s.node, err = consensus.New(s.ctx, config.consensus(s.Leaving()), s.disk); err != nil {
		return err
	}
	if name := s.node.Self().Name; name != config.Name {
		return permanent(fmt.Errorf("the data directory %s belongs to member %q, not %q; correct --name or --data-dir",
			config.DataDir, name, config.Name))
	}
	if s.disk.Identity.ClusterID != identity.ClusterID && !config.Existing && !s.disk.Identity.Joined {
		config.Logger.Warn(
			"the data directory belongs to another cluster than the flags describe; following the directory")
	}
	if err := s.node.Start(s.assemble(code)); err != nil {
		return fmt.Errorf("cannot start from the data directory %s: %w", config.DataDir, err)
	}
	config.Metrics.MustRegister(s.metrics.calls, stateMetrics{s})
	for _, loop := range []func(context.Context){
		s.proposals.forward, s.directory.publish, s.health.watchAlarms, s.checker.reportHashes,
		s.checker.checkOnSchedule, s.files.KeepReconciled, s.compactOnSchedule, s.watchDisk,
	} {
		s.goroutines.Go(func() { loop(s.ctx) })
	}
	return nil
}

// assemble makes the parts, and returns the two ways by which the node calls them.
func (s *Server) assemble(code *codestore.Store) (consensus.StateMachine, consensus.Callbacks) {
	config, logger := &s.config, s.config.Logger
	node, machine := s.node, s.machine
	files := jobfiles.New(filesCluster{node, machine}, code, logger)
	s.hub = watch.NewHub(machine)
	s.hub.Limits = config.Limits.forHub()
	s.limiter = newLimiter(*config, machine)
	s.writer = session.NewWriter(memberLink{s})
	s.proposals = newProposalQueue(node, s.metrics)
	s.health.node, s.health.machine, s.health.limiter, s.health.proposals = node, machine, s.limiter, s.proposals
	s.fileService = &fileService{files: files, store: s, machine: machine, health: s.health}
	s.access = &access{ctx: s.ctx, config: config, node: node, machine: machine, files: files}
	s.directory = &directory{config: config, node: node, machine: machine, proposals: s.proposals}
	s.directory.reload()
	s.backups = &backups{machine: machine, files: files, health: s.health, logger: logger, served: s.metrics.backups}
	s.checker = &stateChecker{
		config: config, node: node, machine: machine, proposals: s.proposals, results: s.metrics.stateChecks,
		marked: wake.NewSignal(), reported: wake.NewSignal(),
	}
	s.leader = &leader{config: config, node: node, machine: machine, goroutines: &s.goroutines}
	members := &membership{
		node: node, leader: s.leader, directory: s.directory, files: files, logger: logger, changed: wake.NewSignal(),
	}
	s.leader.duties = []func(*consensus.Leadership){members.watchNewMembers, s.schedule}

	return applier{s}, consensus.Callbacks{
		Lead: s.leader.begin, Submit: s.leader.submit, ChangeMembers: members.change,
		Files: files.Answer, ListWaits: s.hub.Blocked,
		Expelled: func(cause error) { s.health.fail(explainExpulsion(cause, node.Self(), config.DataDir)) },
		Describe: func(status *peerpb.PeerStatus) {
			status.Calls = s.metrics.calls.Counts()
			status.MaxVersion = fsm.MaxVersion
		},
	}
}

func (s *Server) watchDisk(ctx context.Context) {
	select {
	case err := <-s.disk.Failed():
		s.health.fail(err)
	case <-ctx.Done():
	}
}

// TakeSnapshot saves a snapshot now, and keeps as little of the log as the member ever does.
func (s *Server) TakeSnapshot() error { return s.node.TakeSnapshot() }

// HandOver transfers leadership, if this member has it, and then sends clients elsewhere.
// It takes two seconds at most, or longer on slow machines. Calls under way go on until Close.
func (s *Server) HandOver() {
	defer s.health.leave()
	ctx, cancel := context.WithTimeout(s.health.leaving, consensus.TransferTimeout+s.node.Allowance())
	defer cancel()
	if s.node.Leadership().Local && !s.node.TransferLeadership(ctx) {
		s.config.Logger.Warn("no other member took over in time")
	}
}

// Close stops the member. Calls under way fail with CODE_CLOSED.
func (s *Server) Close() error { return s.close() }

func (s *Server) shutDown() error {
	ctx, cancel := context.WithTimeout(s.ctx, 500*time.Millisecond)
	defer cancel()
	s.writer.Close(ctx)
	return s.release()
}

// release ends whatever has been started.
func (s *Server) release() error {
	s.stop()
	if s.node != nil {
		s.node.Close()
	}
	s.goroutines.Wait()
	if s.fileService != nil {
		s.files.Close()
	}
	if s.disk == nil {
		return nil
	}
	return s.disk.Close()
}
