package membership

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/machine"
	pb "github.com/muster/muster/proto/muster/v1"
)

// introductionGrace is how long a client at an unknown address is held before it is
// refused. A rank may connect before its launcher's introduction has arrived.
const introductionGrace = 5 * time.Second

// allowVariable names further networks whose clients get in, such as the bridge of the ranks' containers.
const allowVariable = "MUSTER_TORCH_ALLOW"

// gate lets only the hosts of a round use node 0's store.
type gate struct {
	allowed machine.Networks
	// loaded is closed once the hosts' records have been read. Then open and tokens no longer change.
	loaded chan struct{}
	// open lets everyone in, because the addresses of some node of the round are unknown.
	open   bool
	tokens map[[sha256.Size]byte]bool

	mu    sync.Mutex
	known map[netip.Addr]bool
	// grown is closed and replaced whenever known gains an address.
	grown chan struct{}
}

func (n *Node) newGate() *gate {
	g := &gate{
		loaded: make(chan struct{}), tokens: map[[sha256.Size]byte]bool{},
		known: map[netip.Addr]bool{}, grown: make(chan struct{}),
	}
	g.add(machine.Addresses()...)
	allowed := strings.Fields(strings.ReplaceAll(os.Getenv(allowVariable), ",", " "))
	var err error
	if g.allowed, err = machine.ParseNetworks(allowed); err != nil {
		n.notifyf("ignoring %s: %v", allowVariable, err) // the job may not need it
	}
	return g
}

func (g *gate) add(addresses ...netip.Addr) {
	g.mu.Lock()
	defer g.mu.Unlock()
	before := len(g.known)
	for _, address := range addresses {
		g.known[address.WithZone("")] = true
	}
	if len(g.known) > before {
		close(g.grown)
		g.grown = make(chan struct{})
	}
}

func (g *gate) knows(peer netip.Addr) (known bool, grown <-chan struct{}) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.known[peer], g.grown
}

// awaitLoaded blocks for as long as the cluster is unreachable, as the client's first call would.
func (g *gate) awaitLoaded(ctx context.Context) error {
	select {
	case <-g.loaded:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (g *gate) Admit(ctx context.Context, peer netip.Addr) error {
	if known, _ := g.knows(peer); known || g.allowed.Contain(peer) {
		return nil
	}
	if err := g.awaitLoaded(ctx); err != nil || g.open {
		return err
	}
	grace, cancel := awake.WithTimeout(context.WithoutCancel(ctx), introductionGrace)
	defer cancel()
	for {
		known, grown := g.knows(peer)
		if known {
			return nil
		}
		select {
		case <-grown:
		case <-grace.Done():
			return fmt.Errorf("no host of the round owns %s or dials from it; to admit it, add it to %s on this host", peer,
				allowVariable)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (g *gate) Introduce(ctx context.Context, peer netip.Addr, token string) error {
	if err := g.awaitLoaded(ctx); err != nil || g.open {
		return err
	}
	if !g.tokens[sha256.Sum256([]byte(token))] {
		return errors.New("its token is that of no host of the round")
	}
	g.add(peer)
	return nil
}

// load reads the records of a round's hosts. If one is missing the gate stays open:
// that host may dial from any address, and to refuse it would kill a healthy job.
func (g *gate) load(ctx context.Context, n *Node, round *pb.Assignment) {
	err := g.readRecords(ctx, n, round)
	if ctx.Err() != nil {
		return
	}
	g.open = err != nil
	close(g.loaded) // first, so that a stalled log holds up no rank
	if g.open {
		n.notifyf("any host that can reach this node may use the store of round %d: %v", round.GetRound(), err)
	}
}

func (g *gate) readRecords(ctx context.Context, n *Node, round *pb.Assignment) error {
	key, end := ops.Below([]byte(hostsPath(n.cfg.RunID)))
	stored, err := n.do(ctx, ops.Batch(ops.Range(&pb.RangeOp{Key: key, End: end})))
	if err != nil {
		return fmt.Errorf("read the addresses of its hosts: %w", err)
	}
	resp, err := n.do(ctx, ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_GetRun{
		GetRun: &pb.GetRun{Id: n.cfg.RunID, NodeLimit: round.GetNodes()}, // members are listed first
	}}))
	if err != nil {
		return fmt.Errorf("list its hosts: %w", err)
	}
	run := resp.GetRendezvous().GetRun()
	if run.GetFence().GetSerial() != round.GetFence().GetSerial() {
		return nil // the round is over
	}

	records := map[[2]string][]hostRecord{}
	for _, kv := range ops.First(stored).GetKvs() {
		var record hostRecord
		if json.Unmarshal(kv.GetValue(), &record) == nil {
			host := [2]string{record.Host, record.Address}
			records[host] = append(records[host], record)
		}
	}
	for _, member := range run.GetNodes() {
		offer := member.GetOffer()
		found := records[[2]string{offer.GetHost(), offer.GetAddress()}]
		if len(found) == 0 {
			return fmt.Errorf("%s has not published its addresses; its muster may need an upgrade", offer.GetHost())
		}
		for _, record := range found {
			g.tokens[sha256.Sum256([]byte(record.Token))] = true
			g.add(record.Owned...)
		}
		if advertised, err := netip.ParseAddr(offer.GetAddress()); err == nil {
			g.add(advertised)
		}
	}
	return nil
}
