package transport

import (
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strconv"

	"github.com/hashicorp/raft"
)

// Member is one member of the cluster. The whole record is kept in raft's
// configuration, so it changes in the same entry as the member's right to vote.
type Member struct {
	ID   uint64   `json:"-"`
	Name string   `json:"name"`
	URLs []string `json:"urls"`
	// Addrs are the host:port of each URL, tried in turn.
	Addrs []string `json:"-"`
	// Disk is the number drawn with the member's data directory. It is zero
	// until a leader has heard from the member.
	Disk    uint64 `json:"disk,omitempty"`
	Learner bool   `json:"-"`
	// Rising marks a learner that is to be promoted once it has caught up.
	Rising bool `json:"rising,omitempty"`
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

// Server is the member as raft's configuration holds it.
func (m Member) Server() raft.Server {
	record, _ := json.Marshal(m) // strings and numbers always encode
	server := raft.Server{ID: serverID(m.ID), Address: raft.ServerAddress(record)}
	if m.Learner {
		server.Suffrage = raft.Nonvoter
	}
	return server
}

// MemberOf undoes Member.Server. Records are checked before they are logged;
// one that cannot be read gives a member that cannot be reached.
func MemberOf(server raft.Server) Member {
	var record Member
	_ = json.Unmarshal([]byte(server.Address), &record)
	m, err := ParseMember(MemberID(server.ID), record.Name, record.URLs)
	if err != nil {
		m.Addrs = []string{string(server.Address)}
	}
	m.Disk, m.Rising, m.Learner = record.Disk, record.Rising, server.Suffrage != raft.Voter
	return m
}

func serverID(id uint64) raft.ServerID { return raft.ServerID(strconv.FormatUint(id, 16)) }

// MemberID is the id of a member in raft's configuration. It is zero for raft's "nobody".
func MemberID(id raft.ServerID) uint64 {
	parsed, _ := strconv.ParseUint(string(id), 16, 64)
	return parsed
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
func (r *Roster) Find(id uint64) (Member, bool) {
	for _, member := range r.Members {
		if member.ID == id {
			return member, true
		}
	}
	return Member{ID: id}, false
}

// IsVoter reports whether there is a member with that id, and it is no learner.
func (r *Roster) IsVoter(id uint64) bool {
	member, found := r.Find(id)
	return found && !member.Learner
}

// Size is the number of members that vote, this one included.
func (r *Roster) Size() int {
	if r.Votes {
		return len(r.Voters) + 1
	}
	return len(r.Voters)
}

// Quorum is how many voters make a majority.
func (r *Roster) Quorum() int { return r.Size()/2 + 1 }

// Roster is the members as of the last Refresh.
func (t *Transport) Roster() *Roster { return t.roster.Load() }

// Refresh brings the roster up to raft's latest configuration, committed or
// not. Raft tells nobody when that changes.
func (t *Transport) Refresh() *Roster {
	t.rosterMu.Lock()
	defer t.rosterMu.Unlock()
	select {
	case <-t.serving:
	default:
		return t.Roster()
	}
	// A member that is joining has no configuration yet.
	if servers := t.raft.GetConfiguration().Configuration().Servers; len(servers) > 0 && !slices.Equal(servers, t.Roster().servers) {
		members := make([]Member, len(servers))
		for i, server := range servers {
			members[i] = MemberOf(server)
		}
		if t.setRoster(members, servers); t.Roster().Votes {
			t.hearsay.Store(new([]Member))
		}
	}
	return t.Roster()
}

// setRoster keeps the connections to members whose URLs are the same.
func (t *Transport) setRoster(members []Member, servers []raft.Server) {
	last, next := t.Roster(), &Roster{Members: members, servers: servers, peers: map[uint64]*peer{}}
	for _, member := range members {
		if member.ID == t.config.Self.ID {
			if next.Votes = !member.Learner; !sameDisk(member.Disk, t.config.Self.Disk) {
				t.disown(errOtherDisk)
			}
			continue
		}
		if next.Peers = append(next.Peers, member); !member.Learner {
			next.Voters = append(next.Voters, member)
		}
		p := last.peers[member.ID]
		if p == nil || !slices.Equal(p.URLs, member.URLs) {
			p = t.newPeer(member)
		}
		next.peers[member.ID] = p
	}
	t.roster.Store(next)
	for id, p := range last.peers {
		if next.peers[id] != p {
			p.dismiss()
		}
	}
}

func (t *Transport) peer(id uint64) (*peer, error) {
	if p := t.Roster().peers[id]; p != nil {
		return p, nil
	}
	if p := t.Refresh().peers[id]; p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("%x is no member of this cluster", id)
}
