package simnet

import "time"

// Fault affects the connections, present and future, that one host dials to another. Faults add up.
type Fault struct {
	// From and To name the hosts. An empty name stands for every host.
	From, To string
	// Refuse resets the connections, and refuses new ones.
	Refuse bool
	// HoldRequests keeps back what the dialling side sends, even its close, and HoldReplies what the other
	// side sends. As with TCP over a dead cable, it arrives afterwards if both ends still wait.
	HoldRequests, HoldReplies bool
	// DropReplies discards what the other side sends. A connection that lost any is reset afterwards.
	DropReplies bool
	// Delay is added in each direction.
	Delay time.Duration
}

// path names the host that dialled a connection, and the host that accepted it.
type path struct{ from, to string }

// Break adds faults, which last until the result is called or the network is healed.
func (n *Network) Break(faults ...Fault) (repair func()) {
	n.change(func() {
		for i := range faults {
			n.faults[&faults[i]] = struct{}{}
		}
	})
	return func() {
		n.change(func() {
			for i := range faults {
				delete(n.faults, &faults[i])
			}
		})
	}
}

// Heal ends every fault.
func (n *Network) Heal() { n.change(func() { clear(n.faults) }) }

func (n *Network) change(edit func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	edit()
	close(n.changed)
	n.changed = make(chan struct{})
	for c := range n.ends {
		c.apply(n.stateOf(c.path))
	}
}

// stateOf sums the faults on a path.
func (n *Network) stateOf(p path) (sum Fault) {
	for f := range n.faults {
		if (f.From == "" || f.From == p.from) && (f.To == "" || f.To == p.to) {
			sum.Refuse = sum.Refuse || f.Refuse
			sum.HoldRequests = sum.HoldRequests || f.HoldRequests
			sum.HoldReplies = sum.HoldReplies || f.HoldReplies
			sum.DropReplies = sum.DropReplies || f.DropReplies
			sum.Delay += f.Delay
		}
	}
	return sum
}
