package access

import (
	"crypto/sha256"
	"fmt"

	"github.com/cespare/xxhash/v2"

	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Caller is who sent a request. The zero Caller is nobody, and may do nothing.
// Its methods return nil for what is allowed, and need the table's lock.
type Caller struct {
	user *user
	// trusted is a member, or anyone while authentication is off.
	trusted bool
	// passwordRevision is that of the login, if the caller came with a token.
	passwordRevision uint64
	// confinement is the only part of the keyspace that a confined caller can use.
	confined    bool
	confinement keyrange.Scope
}

// Identify finds who a principal is.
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
		"the token is not valid, or no longer: log in again")
	errNoCredential = failure(pb.Code_CODE_UNAUTHENTICATED, pb.AuthFailure_AUTH_FAILURE_NO_CREDENTIAL,
		"authentication is on, and the call names no user: give a user and password, or a client certificate")
)

// Reidentify is Identify for a call that was admitted as earlier and is still
// open. It outlasts its token, but not its user's password.
func (t *Table) Reidentify(p *logpb.Principal, earlier Caller) (Caller, *pb.Error) {
	if t.enabled && earlier.passwordRevision != 0 {
		if u := t.users[earlier.Name()]; u != nil && u.record.GetPasswordRevision() == earlier.passwordRevision {
			return Caller{user: u, passwordRevision: earlier.passwordRevision}, nil
		}
	}
	return t.Identify(p)
}

// Confine returns the caller cut down to a prefix's keys and its own teams' jobs.
func (c Caller) Confine(prefix []byte) Caller {
	c.confined, c.confinement = true, keyrange.ScopeOf(prefix)
	return c
}

// Name is empty for a member, and while authentication is off.
func (c Caller) Name() string {
	if c.user == nil {
		return ""
	}
	return c.user.record.GetName()
}

// Owner marks the leases that the caller grants. It is zero if Name is empty.
func (c Caller) Owner() uint64 {
	switch {
	case c.user == nil:
		return 0
	case c.confined:
		return xxhash.Sum64(fmt.Appendf(nil, "%d %s", c.user.record.GetId(), c.confinement)) | 1<<63
	}
	return c.user.record.GetId()
}

// IsRoot reports whether the caller may do everything.
func (c Caller) IsRoot() bool { return c.trusted || (!c.confined && c.rights().root) }

// Holds reports whether the caller holds a role.
func (c Caller) Holds(role string) bool { return c.user != nil && !c.confined && c.user.holds(role) }

var noRights rights

func (c Caller) rights() *rights {
	if c.user == nil {
		return &noRights
	}
	return &c.user.rights
}

// Denied is the refusal of something that the caller may not do.
func (c Caller) Denied(format string, args ...any) *pb.Error {
	who := fmt.Sprintf("user %q", c.Name())
	if c.confined {
		who = fmt.Sprintf("a caller that acts as %s below %.256q", who, c.confinement)
	}
	return pb.Errorf(pb.Code_CODE_PERMISSION_DENIED, "permission denied: %s may not %s", who, fmt.Sprintf(format, args...))
}

func (c Caller) require(held bool, format string, args ...any) *pb.Error {
	if held || c.IsRoot() {
		return nil
	}
	return c.Denied(format, args...)
}

// Root allows only root.
func (c Caller) Root() *pb.Error { return c.require(false, `do this, which needs the role "root"`) }

// Agent allows running jobs on a node.
func (c Caller) Agent() *pb.Error {
	return c.require(!c.confined && c.rights().agent, `act for a node, which needs the permission "agent"`)
}

// Nodes allows operating the nodes.
func (c Caller) Nodes() *pb.Error {
	return c.require(!c.confined && c.rights().nodes, `operate nodes, which needs the permission "nodes"`)
}

// Jobs allows using a team's jobs.
func (c Caller) Jobs(team string) *pb.Error {
	return c.require(c.InTeam(team), `use the jobs of team %.256q, which needs the permission "jobs" for that team`, team)
}

// InTeam is Jobs for a long list: it words no refusal.
func (c Caller) InTeam(team string) bool { return c.rights().teams[team] || c.IsRoot() }

// AnyJobs allows whoever may use some team's jobs.
func (c Caller) AnyJobs() *pb.Error {
	return c.require(len(c.rights().teams) > 0, `use jobs, which needs the permission "jobs" for a team`)
}

// Read allows reading every key in a range.
func (c Caller) Read(keys keyrange.Range) *pb.Error { return c.use("read", c.rights().read, keys) }

// Write allows writing every key in a range.
func (c Caller) Write(keys keyrange.Range) *pb.Error { return c.use("write", c.rights().write, keys) }

// ReadWrite allows both.
func (c Caller) ReadWrite(keys keyrange.Range) *pb.Error {
	if err := c.Write(keys); err != nil {
		return err
	}
	return c.Read(keys)
}

func (c Caller) use(verb string, permitted cover, keys keyrange.Range) *pb.Error {
	inside := !c.confined || within(keys, c.confinement.All())
	switch {
	case c.trusted || (inside && (c.rights().root || permitted.contains(keys))):
		return nil
	case keys.Single:
		return c.Denied("%s %.256q", verb, keys.Start)
	case keys.Start == "" && keys.End == "":
		return c.Denied("%s the whole keyspace; give a prefix", verb)
	case keys.IsPrefix():
		return c.Denied("%s all that begins with %.256q", verb, keys.Start)
	}
	return c.Denied("%s all from %.256q to %.256q", verb, keys.Start, keys.End)
}

// Has allows a caller that has a permission.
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
