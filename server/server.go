// Package server is one member of a muster cluster: Raft, the paths that
// writes, reads and waits take, and the leader's duties. It has no client port;
// front ends call it.
//
// Begin at [Start] and [Server.Do]. A write goes through proposals.go, forward.go,
// lead.go and apply.go, in that order; a read goes through read.go.
package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/disk"
	"github.com/muster/muster/server/jobfiles"
	"github.com/muster/muster/server/watch"
	"github.com/muster/muster/transport"
)

// Server is a running member.
type Server struct {
	config Config
	logger hclog.Logger
	self   transport.Member

	disk       *disk.Store
	transport  *transport.Transport
	raft       *raft.Raft
	machine    *fsm.Machine
	passwords  *auth.Verifier
	hub        *watch.Hub
	writer     *session.Writer
	metrics    *metrics
	jobMetrics *jobMetrics
	files      *jobfiles.Service
	limiter    *limiter

	epoch   atomic.Pointer[epoch]
	hold    atomic.Pointer[hold]
	applied appliedIndex
	// reloading orders the changes to raft's settings.
	reloading    sync.Mutex
	proposals    proposalQueue
	reads        readQueue
	snapshots    snapshotTrigger
	membership   membership
	backups      backupTable
	checks       stateChecks
	accessReplay accessReplay
	// corrupt is what clients are told while an alarm names this member.
	corrupt atomic.Pointer[pb.Error]

	failure atomic.Pointer[error]
	failed  chan error

	// leaving ends when clients should go elsewhere, and ctx when the member stops.
	leaving    context.Context
	leave      context.CancelFunc
	ctx        context.Context
	stop       context.CancelFunc
	goroutines sync.WaitGroup
	// unsettled has a unit taken for each entry that raft has yet to answer for.
	unsettled *semaphore.Weighted
	close     func() error
}

// Start opens the data directory and joins the cluster. It does not wait for a
// quorum: calls are held until there is one. ctx ends only a new member's wait
// to be told who it is.
func Start(ctx context.Context, config Config) (*Server, error) {
	s := &Server{config: config.withDefaults(), machine: fsm.New(), passwords: auth.NewVerifier(), failed: make(chan error, 1)}
	s.logger, s.hub, s.metrics = s.config.Logger, watch.NewHub(s.machine), newMetrics(s.config.Logger)
	s.limiter = newLimiter(s.config, s.machine)
	s.hub.Limits = s.config.Limits.forHub()
	s.proposals.meter = s.metrics.calls
	s.jobMetrics = newJobMetrics(s.machine)
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.leaving, s.leave = context.WithCancel(s.ctx)
	s.writer, s.close = session.NewWriter(memberLink{s}), sync.OnceValue(s.shutDown)
	s.unsettled = semaphore.NewWeighted(math.MaxInt64)
	s.membership.init()
	s.proposals.init(rand.Uint64())
	s.reads.arrived, s.snapshots.due = wake.NewSignal(), wake.NewSignal()
	s.checks.marked, s.checks.reported = wake.NewSignal(), wake.NewSignal()
	s.epoch.Store(s.newEpoch(0, 0, nil))

	if err := s.open(ctx); err != nil {
		for _, listener := range config.PeerListeners {
			_ = listener.Close()
		}
		return nil, errors.Join(err, s.release())
	}
	s.transport.Serve(s.raft, peerHandler{s})
	s.disk.KeepHeld(s.transport.Held)
	for _, duty := range []func(){
		s.trackLeadership, s.sendProposals, s.confirmReads, s.watchLeader, s.takeSnapshots, s.publishSelf, s.watchDisk, s.watchMembership, s.compactOnSchedule,
		s.checkStates, s.reportHashes, s.watchAlarms, s.tendCode,
	} {
		s.goroutines.Go(duty)
	}
	s.logger.Info("member started", "name", s.self.Name, "id", fmt.Sprintf("%x", s.self.ID),
		"cluster", fmt.Sprintf("%x", s.disk.Identity.ClusterID), "members", len(s.transport.Roster().Members), "last_index", s.raft.LastIndex())
	return s, nil
}

func (s *Server) open(ctx context.Context) error {
	identity, err := s.config.identity()
	if err != nil {
		return permanent(err)
	}
	var join func() (disk.Identity, error)
	if s.config.Existing {
		join = func() (disk.Identity, error) { return s.join(ctx, identity) }
	}
	s.disk, err = disk.Open(disk.Options{
		Dir: s.config.DataDir, LogStore: s.config.LogStore, Identity: identity, Join: join, Logger: s.logger,
		Faults: s.config.DiskFaults, Appended: s.metrics.appended,
	})
	if err != nil {
		return err
	}
	if err := s.openFiles(); err != nil {
		return err
	}
	voters, peers, err := s.loadMembers()
	if err != nil {
		return err
	}
	if s.disk.Identity.ClusterID != identity.ClusterID && !s.config.Existing && !s.disk.Identity.Joined {
		s.logger.Warn("the data directory belongs to another cluster than the flags describe; following the directory")
	}
	config := s.transportConfig()
	config.Cluster, config.Self, config.Peers, config.Listeners = s.disk.Identity.ClusterID, s.self, peers, s.config.PeerListeners
	config.SyncVote, config.Held = s.disk.SyncVote, s.disk.Held()
	if config.Found, err = s.founder(voters); err != nil {
		return err
	}
	s.transport = transport.New(config)
	if err := s.startRaft(); err != nil {
		return fmt.Errorf("cannot start from the data directory %s: %w", s.config.DataDir, err)
	}
	return s.registerMetrics()
}

// transportConfig has what holds even before the member has an identity.
func (s *Server) transportConfig() transport.Config {
	return transport.Config{
		Dial: s.config.Dial, Guard: s.config.PeerGuard, Stalled: s.diskStalled, Logger: s.logger, Unprecedented: s.config.Unprecedented,
		ElectionTimeout: s.config.ElectionTimeout, HeartbeatInterval: s.config.HeartbeatInterval,
	}
}

// founder returns what writes a new cluster's first entry, or nil if this member has a cluster already.
func (s *Server) founder(voters raft.Configuration) (func(), error) {
	last, err := s.disk.Log.LastIndex()
	snapshots, listErr := s.disk.Snapshots.List()
	if err = cmp.Or(err, listErr); err != nil || last > 1 || len(snapshots) > 0 || s.disk.Identity.Joined {
		return nil, err
	}
	return func() {
		// It is refused if the entry is there, or a leader has spoken and will send it. The disk reports its own failures.
		_ = s.raft.BootstrapCluster(voters).Error()
	}, nil
}

// loadMembers reads those that there were when the data directory was made.
func (s *Server) loadMembers() (voters raft.Configuration, peers []transport.Member, _ error) {
	for _, stored := range s.disk.Identity.Members {
		member, err := transportMember(stored)
		if err != nil {
			return voters, nil, err
		}
		voters.Servers = append(voters.Servers, member.Server())
		if member.ID == s.disk.Identity.MemberID {
			s.self = member
			s.self.Disk = s.disk.Identity.Disk
		} else {
			peers = append(peers, member)
		}
	}
	if s.self.Name != s.config.Name {
		return voters, nil, permanent(fmt.Errorf("the data directory %s belongs to member %q, not %q; correct --name or --data-dir",
			s.config.DataDir, s.self.Name, s.config.Name))
	}
	return voters, peers, nil
}

func (s *Server) startRaft() (err error) {
	config := raft.DefaultConfig()
	config.LocalID, config.Logger = s.self.Server().ID, newRaftLogger(s.logger)
	config.HeartbeatTimeout, config.ElectionTimeout, config.LeaderLeaseTimeout = s.raftTimeout(), s.raftTimeout(), s.raftTimeout()
	// Commit notices do this timer's job, unless one is lost.
	config.CommitTimeout = 250 * time.Millisecond
	// Raft counts entries, whose sizes vary a millionfold; takeSnapshots counts bytes too.
	config.SnapshotThreshold, config.SnapshotInterval = math.MaxUint64, 24*time.Hour
	config.MaxAppendEntries, config.NoLegacyTelemetry = 256, true

	d := s.disk
	s.raft, err = raft.NewRaft(config, applier{s}, d.Log, d.Stable, d.Snapshots, s.transport)
	// Raft settles for an older snapshot if the latest does not load, and hides why.
	if cause := s.failure.Load(); cause != nil {
		return *cause
	}
	return err
}

// Failed yields once if the member cannot go on, after which it should be closed.
func (s *Server) Failed() <-chan error { return s.failed }

func (s *Server) fail(err error) {
	if s.failure.CompareAndSwap(nil, &err) {
		s.leave()
		s.failed <- err
	}
}

func (s *Server) watchDisk() {
	select {
	case err := <-s.disk.Failed():
		s.fail(err)
	case <-s.ctx.Done():
	}
}
