package membership

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"time"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/machine"
	"github.com/muster/muster/internal/util/wake"
)

const (
	// maxHostAddresses bounds a host's record. The address that it dials from is introduced separately.
	maxHostAddresses = 64
	// introductionPeriod is how soon a host's new address, or its NAT's, is let in.
	introductionPeriod  = 30 * time.Second
	introductionTimeout = 10 * time.Second
	// A NAT may draw each connection's address from a pool. A host behind one introduces itself
	// until no new address has appeared in this many tries for each address that it has seen.
	samplesPerAddress = 16
	// maxSamples bounds those further introductions, for each node and round.
	maxSamples = 64
)

// hostRecord tells node 0 which addresses belong to a node. It is kept as JSON, in
// a key under the node's lease that only those who may read the run can read.
type hostRecord struct {
	// Host and Address are those of the node's offer.
	Host    string `json:"host"`
	Address string `json:"address"`
	// Owned are the addresses of the host's interfaces.
	Owned []netip.Addr `json:"owned"`
	// Token lets the node introduce the address that it dials from.
	Token string `json:"token"`
}

// hostsPath is the prefix of a run's host records, beside the namespaces of its rounds.
func hostsPath(runID string) string { return keyrange.Segment(runID) + "/hosts" }

func (n *Node) hostKey() []byte {
	return fmt.Appendf(nil, "%s/%x", hostsPath(n.cfg.RunID), int64(n.lease))
}

// sharesStore reports whether the ranks' store is open to other hosts.
func (n *Node) sharesStore() bool { return !n.cfg.LocalStore && !n.cfg.Address.IsLoopback() }

// publishHost comes before the first join under a lease, so that a member of a round
// has no record only if its launcher is too old to write one.
func (n *Node) publishHost(ctx context.Context) {
	if !n.sharesStore() {
		return
	}
	if n.token == "" {
		n.token = rand.Text()
	}
	owned := machine.Addresses()
	record, _ := json.Marshal(hostRecord{ // it has nothing that could fail to encode
		Host: n.offer.GetHost(), Address: n.offer.GetAddress(), Token: n.token,
		Owned: owned[:min(len(owned), maxHostAddresses)],
	})
	// If the failure matters, the join fails too. Node 0 reports a missing record.
	_, _ = n.do(ctx, ops.Batch(ops.Put(n.hostKey(), record, int64(n.lease))))
}

// keepIntroduced shows node 0 from which addresses this host's connections reach it. It
// needs no cluster, so the ranks of a node that is cut off from that still get in.
func (r *Round) keepIntroduced(ctx context.Context, token string) {
	store := net.JoinHostPort(r.StoreHost, strconv.Itoa(r.StorePort))
	sampler := natSampler{seen: map[netip.Addr]bool{}}
	once := func() (netip.Addr, error) {
		attempt, cancel := context.WithTimeout(ctx, introductionTimeout)
		defer cancel()
		return r.node.cfg.Proxy.Introduce(attempt, store, token)
	}
	for failures, pause := 0, time.Duration(0); wake.After(ctx, pause); {
		switch gated, err := sampler.introduce(once); {
		case err != nil: // the ranks report a store that they cannot reach
			failures++
			pause = min(time.Duration(failures)*retryPause, introductionPeriod)
		case !gated:
			return
		default:
			failures, pause = 0, introductionPeriod
		}
	}
}

// natSampler finds the addresses of a NAT's pool. After an error it resumes where it stopped.
type natSampler struct {
	seen      map[netip.Addr]bool
	due, made int
}

// introduce makes one introduction, and more if a new address of a NAT has shown.
func (s *natSampler) introduce(once func() (netip.Addr, error)) (gated bool, err error) {
	for {
		address, err := once()
		if err != nil || !address.IsValid() {
			return false, err
		}
		if !s.seen[address] {
			s.seen[address] = true
			if iface, _, _ := machine.InterfaceWith(address); iface == "" {
				s.due = min(s.made+samplesPerAddress*len(s.seen), maxSamples)
			}
		}
		if s.made >= s.due {
			return true, nil
		}
		s.made++
	}
}
