package testbed

// Manner is how a cut looks to the members.
type Manner int

const (
	// Closed connections, as when a firewall rejects them.
	Closed Manner = iota
	// Silent black holes, as when a cable is pulled.
	Silent
)

func (how Manner) String() string { return [...]string{"closed", "silent"}[how] }

// Clients returns the link of all who dial the member's Endpoint.
func (m *Member) Clients() *Link { return m.clients.link(anyone) }

// LinkTo returns the connections that m dials to another member on loopback.
// They carry m's requests and the other's replies.
func (m *Member) LinkTo(other *Member) *Link { return other.peers.link(m.ID()) }

// Cut breaks one direction between two members. Closed refuses the connections
// that from dials; Silent stops every byte from it, its replies included.
func (c *Cluster) Cut(how Manner, from, to *Member) {
	if how == Closed {
		from.LinkTo(to).Refuse()
		return
	}
	from.LinkTo(to).HoldRequests()
	to.LinkTo(from).HoldReplies()
}

// Partition cuts both directions between each of one side and each of the
// other. A member on neither side is a bridge. Clients still reach everyone.
func (c *Cluster) Partition(how Manner, side, otherSide []*Member) {
	for _, a := range side {
		for _, b := range otherSide {
			c.Cut(how, a, b)
			c.Cut(how, b, a)
		}
	}
}

// Isolate partitions the given members from the rest.
func (c *Cluster) Isolate(how Manner, members ...*Member) {
	c.Partition(how, members, c.Others(members...))
}

// Heal lifts the faults of every link. It restarts and resumes nobody.
func (c *Cluster) Heal() {
	for _, m := range c.Members {
		for _, r := range m.relays() {
			r.heal()
		}
	}
}
