package access

import (
	"crypto/sha256"
	"sort"

	"github.com/muster/muster/fsm/checks"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// At either limit, a login revokes the same user's oldest token.
const (
	maxTokensOfUser = 1 << 16
	maxTokens       = 1 << 20
)

type digest = [sha256.Size]byte

type token struct {
	digest      digest
	expiresUnix int64
}

// Issue records a login's token, unless the password has changed since it was checked. It is idempotent.
func (t *Table) Issue(issued *logpb.IssuedToken) *pb.Error {
	u := t.users[issued.GetUser()]
	switch {
	case !t.enabled:
		return checks.ErrAuthOff
	case u == nil || u.record.GetPasswordRevision() != issued.GetPasswordRevision() ||
		len(issued.GetDigest()) != sha256.Size:
		return checks.ErrWrongPassword
	case t.tokens[digest(issued.GetDigest())] != nil:
		return nil
	}
	t.dropTokens(u, sort.Search(len(u.tokens), func(i int) bool {
		return u.tokens[i].expiresUnix > issued.GetIssuedUnix()
	}))
	if len(u.tokens) >= maxTokensOfUser || (len(t.tokens) >= maxTokens && len(u.tokens) > 0) {
		t.dropTokens(u, 1)
	}
	t.addToken(u, issued)
	return nil
}

func (t *Table) addToken(u *user, issued *logpb.IssuedToken) {
	added := token{digest(issued.GetDigest()), issued.GetExpiresUnix()}
	if len(u.tokens) > 0 { // members' clocks differ, but tokens must stay sorted by expiry
		added.expiresUnix = max(added.expiresUnix, u.tokens[len(u.tokens)-1].expiresUnix)
	}
	u.tokens = append(u.tokens, added)
	t.tokens[added.digest] = u
}

func (t *Table) dropTokens(u *user, oldest int) {
	for _, dropped := range u.tokens[:oldest] {
		delete(t.tokens, dropped.digest)
	}
	if u.tokens = u.tokens[oldest:]; len(u.tokens) == 0 {
		u.tokens = nil
	}
}

func (t *Table) RevokeAllTokens() {
	for _, u := range t.users {
		t.dropTokens(u, len(u.tokens))
	}
}
