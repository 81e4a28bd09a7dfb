package access

import (
	"crypto/sha256"
	"fmt"

	"github.com/cespare/xxhash/v2"

	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Caller is the sender of a request. The zero Caller has no permissions. Methods that check a permission return nil if
// it is held. The table's lock must be held while they run.
type Caller struct {
	user *user
	// trusted is set for a cluster member, and for anyone while authentication is off.
	trusted bool
	// passwordRevision identifies the password that the caller logged in with. It is zero without a token.
	passwordRevision uint64
	// If confined is set, the caller can use only the keys within confinement.
	confined    bool
	confinement keyrange.Scope
}

// Identify authenticates a principal.
func (t *Table) Identify(p *logpb.Principal) (Caller, *pb.Error) {
	switch {
	case !t.enabled || p.GetMember():
		return Caller{trusted: true}, nil
	case len(p.GetTokenDigest()) == sha256.Size:
		if u := t.tokens[digest(p.GetTokenDigest())]; u != nil {
			return Caller{user: u, passwordRevision: u.record.GetPasswordRevision()}, nil
		}
		return Caller{}, errBadToken
	case p.GetCertificateName() != "":
		if u := t.users[p.GetCertificateName()]; u != nil {
			return Caller{user: u}, nil
		}
		return Caller{}, failure(pb.Code_CODE_UNAUTHENTICATED, pb.AuthFailure_AUTH_FAILURE_UNKNOWN_NAME,
			"the client certificate names %.256q, and there is no such user", p.GetCertificateName())
	}
	return Caller{}, errNoCredential
}

var (
	errBadToken = failure(pb.Code_CODE_UNAUTHENTICATED, pb.AuthFailure_AUTH_FAILURE_BAD_TOKEN,
		"the token is not valid or has expired: log in again")
	errNoCredential = failure(pb.Code_CODE_UNAUTHENTICATED, pb.AuthFailure_AUTH_FAILURE_NO_CREDENTIAL,
		"authentication is on, and the call names no user: give a user and password, or a client certificate")
)

// Reidentify is Identify for a call that is still open and was already authenticated as earlier. Such a call stays
// valid after its token expires, but not after its user's password changes.
func (t *Table) Reidentify(p *logpb.Principal, earlier Caller) (Caller, *pb.Error) {
	if t.enabled && earlier.passwordRevision != 0 {
		if u := t.users[earlier.Name()]; u != nil && u.record.GetPasswordRevision() == earlier.passwordRevision {
			return Caller{user: u, passwordRevision: earlier.passwordRevision}, nil
		}
	}
	return t.Identify(p)
}

// Confine returns the caller restricted to the keys under prefix and to its own teams' jobs.
func (c Caller) Confine(prefix []byte) Caller {
	c.confined, c.confinement = true, keyrange.ScopeOf(prefix)
	return c
}

// Name returns the user's name. It is empty for a cluster member, and while authentication is off.
func (c Caller) Name() string {
	if c.user == nil {
		return ""
	}
	return c.user.record.GetName()
}

// Owner returns the id that is recorded on the leases that the caller grants. It is zero if Name is empty.
func (c Caller) Owner() uint64 {
	switch {
	case c.user == nil:
		return 0
	case c.confined:
		return xxhash.Sum64(fmt.Appendf(nil, "%d %s", c.user.record.GetId(), c.confinement)) | 1<<63
	}
	return c.user.record.GetId()
}

func (c Caller) IsRoot() bool { return c.trusted || (!c.confined && c.rights().root) }

func (c Caller) Holds(role string) bool { return c.user != nil && !c.confined && c.user.holds(role) }

var noRights rights

func (c Caller) rights() *rights {
	if c.user == nil {
		return &noRights
	}
	return &c.user.rights
}

// Denied returns a PERMISSION_DENIED error. The format describes what the caller may not do.
func (c Caller) Denied(format string, args ...any) *pb.Error {
	who := fmt.Sprintf("user %q", c.Name())
	if c.confined {
		who = fmt.Sprintf("a caller that acts as %s below %.256q", who, c.confinement)
	}
	return pb.Errorf(pb.Code_CODE_PERMISSION_DENIED, "permission denied: %s may not %s",
		who, fmt.Sprintf(format, args...))
}

func (c Caller) require(held bool, format string, args ...any) *pb.Error {
	if held || c.IsRoot() {
		return nil
	}
	return c.Denied(format, args...)
}

func (c Caller) Root() *pb.Error { return c.require(false, `do this, which needs the role "root"`) }

// Agent requires the permission to run jobs on a node.
func (c Caller) Agent() *pb.Error {
	return c.require(!c.confined && c.rights().agent, `act for a node, which needs the permission "agent"`)
}

// Nodes requires the permission to operate nodes.
func (c Caller) Nodes() *pb.Error {
	return c.require(!c.confined && c.rights().nodes, `operate nodes, which needs the permission "nodes"`)
}

// Jobs requires the permission to use a team's jobs.
func (c Caller) Jobs(team string) *pb.Error {
	return c.require(c.InTeam(team),
		`use the jobs of team %.256q, which needs the permission "jobs" for that team`, team)
}

// InTeam is like Jobs, but builds no error, so it is cheap enough to filter a long list.
func (c Caller) InTeam(team string) bool { return c.rights().teams[team] || c.IsRoot() }

// AnyJobs requires the permission to use the jobs of at least one team.
func (c Caller) AnyJobs() *pb.Error {
	return c.require(len(c.rights().teams) > 0, `use jobs, which needs the permission "jobs" for a team`)
}

func (c Caller) Read(keys keyrange.Range) *pb.Error { return c.use("read", c.rights().read, keys) }

func (c Caller) Write(keys keyrange.Range) *pb.Error { return c.use("write", c.rights().write, keys) }

func (c Caller) ReadWrite(keys keyrange.Range) *pb.Error {
	if err := c.Write(keys); err != nil {
		return err
	}
	return c.Read(keys)
}

func (c Caller) use(verb string, permitted rangeSet, keys keyrange.Range) *pb.Error {
	inside := !c.confined || within(keys, c.confinement.All())
	switch {
	case c.trusted || (inside && (c.rights().root || permitted.contains(keys))):
		return nil
	case keys.Single:
		return c.Denied("%s %.256q", verb, keys.Start)
	case keys.Start == "" && keys.End == "":
		return c.Denied("%s the whole keyspace; give a prefix", verb)
	case keys.IsPrefix():
		return c.Denied("%s all keys that begin with %.256q", verb, keys.Start)
	}
	return c.Denied("%s all keys from %.256q to %.256q", verb, keys.Start, keys.End)
}

// Has requires the given permission.
func (c Caller) Has(p *pb.Permission) *pb.Error {
	keys := keyrange.Scope("").Range(p.GetKey(), p.GetEnd())
	switch p.GetKind() {
	case pb.Permission_KIND_USER:
		return nil
	case pb.Permission_KIND_READ:
		return c.Read(keys)
	case pb.Permission_KIND_WRITE:
		return c.Write(keys)
	case pb.Permission_KIND_READWRITE:
		return c.ReadWrite(keys)
	case pb.Permission_KIND_JOBS:
		if p.GetTeam() == "" {
			return c.AnyJobs()
		}
		return c.Jobs(p.GetTeam())
	case pb.Permission_KIND_AGENT:
		return c.Agent()
	case pb.Permission_KIND_NODES:
		return c.Nodes()
	}
	return c.Root()
}
