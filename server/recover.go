package server

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/muster/muster/fsm"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/disk"
)

// Survivor is a stopped member's data directory, held open, from which a cluster
// that has lost its majority can begin again.
type Survivor struct {
	// Self is the member, and Others are the rest as it last knew them.
	Self   Peer
	Others []Peer
	// LastTerm and LastIndex end its log. Of several survivors, the one with the
	// highest term, and then index, has the most.
	LastTerm, LastIndex uint64
	// State is what the whole log leads to. That includes a tail that may never
	// have committed, since it cannot be told from one that did.
	State *pb.Status
	// WithoutCode has the ids of the jobs that have not ended, and whose code the directory lacks.
	WithoutCode []string

	store   *disk.Store
	machine *fsm.Machine
}

// OpenSurvivor reads a data directory. It changes nothing that starting the member would not. The caller closes it.
func OpenSurvivor(dataDir string) (*Survivor, error) {
	store, err := disk.Open(disk.Options{Dir: dataDir, Purpose: disk.Recover})
	if err != nil {
		return nil, err
	}
	s := &Survivor{store: store, machine: fsm.New()}
	if err := s.load(); err != nil {
		_ = store.Close()
		return nil, fmt.Errorf("data directory %s: %w", dataDir, err)
	}
	jobs := s.machine.Snapshot().JobsWithCode()
	s.WithoutCode = lackingCode(jobs, intactCodeIn(dataDir, jobs))
	return s, nil
}

func (s *Survivor) load() error {
	end, err := consensus.Replay(s.store, s.machine.Restore, func(index, term uint64, data []byte) error {
		_, err := s.machine.Apply(index, term, data)
		return err
	})
	if err != nil {
		return err
	}
	s.LastTerm, s.LastIndex = end.Term, end.Index
	s.State = s.machine.Status()
	identity := s.store.Identity
	s.State.ClusterId, s.State.MemberId = identity.ClusterID, identity.MemberID
	s.State.Alarms = s.machine.Alarms()
	for _, member := range end.Members {
		if peer := (Peer{Name: member.String(), URLs: member.URLs}); member.ID == identity.MemberID {
			s.Self.URLs = peer.URLs
		} else {
			s.Others = append(s.Others, peer)
		}
	}
	// The log may not have reached the entry that added it, or may have removed it.
	i := slices.IndexFunc(identity.Members, func(m disk.Member) bool { return m.ID == identity.MemberID })
	if i < 0 || s.LastIndex == 0 {
		return errors.New("its member never received any of the cluster's log")
	}
	if s.Self.Name = identity.Members[i].Name; s.Self.URLs == nil {
		s.Self.URLs = identity.Members[i].PeerURLs
	}
	return nil
}

// Recover makes the directory that of a new cluster whose one member is Self,
// and closes it. The old members are refused from then on.
func (s *Survivor) Recover() (cluster uint64, err error) {
	identity := s.store.Identity
	identity.ClusterID = rand.Uint64() | 1
	identity.Members = []disk.Member{{ID: identity.MemberID, Name: s.Self.Name, PeerURLs: s.Self.URLs}}
	s.machine.Reconfigure(s.LastIndex+1, nil)
	s.machine.ResetAfterRestore(0)
	return identity.ClusterID, rewrite(s.store, disk.Recover, identity, s.machine)
}

// Close releases the directory.
func (s *Survivor) Close() error { return s.store.Close() }
