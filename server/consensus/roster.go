package consensus

import (
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strconv"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/server/disk"
	"github.com/muster/muster/transport"
)

// Member is one member of the cluster. The record is stored, as JSON, in the address field of raft's configuration,
// so it changes in the same log entry as the member's right to vote.
type Member struct {
	ID   uint64   `json:"-"`
	Name string   `json:"name"`
	URLs []string `json:"urls"`
	// Addrs are the host:port of each URL, tried in turn.
	Addrs []string `json:"-"`
	// DataDirID identifies the member's data directory. It is zero until a leader has heard from the member.
	DataDirID uint64 `json:"disk,omitempty"`
	Learner   bool   `json:"-"`
	// AutoPromote marks a learner that is to be promoted once it has caught up.
	AutoPromote bool `json:"rising,omitempty"`
}

// ParseMember checks a member's peer URLs and finds their addresses.
func ParseMember(id uint64, name string, urls []string) (Member, error) {
	member := Member{ID: id, Name: name, URLs: urls}
	for _, raw := range urls {
		parsed, err := url.Parse(raw)
		if err != nil || (parsed.Scheme != "http" && parsed.Scheme != "https") || parsed.Port() == "" {
			return member, fmt.Errorf("the peer URL %q of member %s is not of the form http://host:port", raw, member)
		}
		member.Addrs = append(member.Addrs, parsed.Host)
	}
	if len(urls) == 0 {
		return member, fmt.Errorf("member %s has no peer URL", member)
	}
	return member, nil
}

// ParseMembers is ParseMember for the members of a data directory's identity.
func ParseMembers(stored []disk.Member) (members []Member, err error) {
	members = make([]Member, len(stored))
	for i, m := range stored {
		if members[i], err = ParseMember(m.ID, m.Name, m.PeerURLs); err != nil {
			return nil, err
		}
	}
	return members, nil
}

// String is the member's name or, until it has one, its id.
func (m Member) String() string {
	if m.Name == "" {
		return fmt.Sprintf("%016x", m.ID)
	}
	return m.Name
}

// SharesAddress reports whether the two members have a peer address in common.
func (m Member) SharesAddress(other Member) bool {
	return slices.ContainsFunc(m.Addrs, func(addr string) bool { return slices.Contains(other.Addrs, addr) })
}

func (m Member) address() raft.ServerAddress {
	record, _ := json.Marshal(m) // strings and numbers always encode
	return raft.ServerAddress(record)
}

func configurationOf(voters []Member) (configuration raft.Configuration) {
	for _, m := range voters {
		configuration.Servers = append(configuration.Servers, raft.Server{ID: serverID(m.ID), Address: m.address()})
	}
	return configuration
}

// membersOf decodes a configuration. Records are checked before they are logged;
// one that cannot be read gives a member that cannot be reached.
func membersOf(configuration raft.Configuration) (members []Member) {
	for _, server := range configuration.Servers {
		var record Member
		_ = json.Unmarshal([]byte(server.Address), &record)
		m, err := ParseMember(memberID(server.ID), record.Name, record.URLs)
		if err != nil {
			m.Addrs = []string{string(server.Address)}
		}
		m.DataDirID, m.AutoPromote, m.Learner = record.DataDirID, record.AutoPromote, server.Suffrage != raft.Voter
		members = append(members, m)
	}
	return members
}

func serverID(id uint64) raft.ServerID { return raft.ServerID(strconv.FormatUint(id, 16)) }

// memberID is zero for the empty id, by which raft means nobody.
func memberID(id raft.ServerID) uint64 {
	parsed, _ := strconv.ParseUint(string(id), 16, 64)
	return parsed
}

func findMember(members []Member, id uint64) (Member, bool) {
	if i := slices.IndexFunc(members, func(m Member) bool { return m.ID == id }); i >= 0 {
		return members[i], true
	}
	return Member{ID: id}, false
}

// Roster is the members in one configuration. It is never modified.
type Roster struct {
	Members []Member
	// Peers are all the members but this one, and Voters those of them that vote.
	Peers, Voters []Member
	// Votes says whether this member does.
	Votes bool

	servers []raft.Server
	peers   map[uint64]*peer
}

// Find returns the member with an id.
func (r *Roster) Find(id uint64) (Member, bool) { return findMember(r.Members, id) }

// Size is the number of members that vote, this one included.
func (r *Roster) Size() int {
	if r.Votes {
		return len(r.Voters) + 1
	}
	return len(r.Voters)
}

// Quorum is how many voters make a majority.
func (r *Roster) Quorum() int { return r.Size()/2 + 1 }

// Roster returns the members, without taking a lock. It may be one change behind LatestRoster.
func (n *Node) Roster() *Roster { return n.roster.Load() }

// LatestRoster returns the members in raft's latest configuration, committed or not.
// Raft tells nobody when that changes.
func (n *Node) LatestRoster() *Roster {
	n.rosterMu.Lock()
	defer n.rosterMu.Unlock()
	if !wake.Closed(n.started) {
		return n.Roster()
	}
	// A member that is joining has no configuration yet.
	latest := n.raft.GetConfiguration().Configuration()
	if len(latest.Servers) > 0 && !slices.Equal(latest.Servers, n.Roster().servers) {
		if n.setRoster(membersOf(latest), latest.Servers); n.Roster().Votes {
			n.admission.unconfirmedPeers.Store(new([]Member))
		}
	}
	return n.Roster()
}

// setRoster keeps the connections to members whose URLs are the same.
func (n *Node) setRoster(members []Member, servers []raft.Server) {
	last, next := n.Roster(), &Roster{Members: members, servers: servers, peers: map[uint64]*peer{}}
	for _, member := range members {
		if member.ID == n.self.ID {
			if next.Votes = !member.Learner; !sameDataDir(member.DataDirID, n.self.DataDirID) {
				n.expel(transport.ErrOtherDataDir)
			}
			continue
		}
		if next.Peers = append(next.Peers, member); !member.Learner {
			next.Voters = append(next.Voters, member)
		}
		p := last.peers[member.ID]
		if p == nil || !slices.Equal(p.urls, member.URLs) {
			p = n.newPeer(member)
		}
		p.link.DataDirID.Store(member.DataDirID)
		next.peers[member.ID] = p
	}
	n.roster.Store(next)
	for id, p := range last.peers {
		if next.peers[id] != p {
			p.link.Close()
		}
	}
}

func (n *Node) peer(id uint64) (*peer, error) {
	if p := n.Roster().peers[id]; p != nil {
		return p, nil
	}
	if p := n.LatestRoster().peers[id]; p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("%x is no member of this cluster", id)
}
