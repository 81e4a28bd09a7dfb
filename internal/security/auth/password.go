package auth

import (
	"context"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"golang.org/x/crypto/bcrypt"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// MaxPasswordBytes is all that bcrypt takes.
const MaxPasswordBytes = 72

// HashCost is bcrypt's cost for new passwords. Only tests change it.
var HashCost = bcrypt.DefaultCost

// Hash returns what the cluster keeps of a password.
func Hash(ctx context.Context, password string) (hash []byte, err error) {
	if password == "" || len(password) > MaxPasswordBytes {
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "a password must have from 1 to %d bytes", MaxPasswordBytes)
	}
	err = hashing.run(ctx, netip.AddrPort{}, "", func() (err error) {
		hash, err = bcrypt.GenerateFromPassword([]byte(password), HashCost)
		return err
	})
	return hash, err
}

// IsHash reports whether text has the form of a hash.
func IsHash(text []byte) bool {
	_, err := bcrypt.Cost(text)
	return err == nil
}

// HashFor is Hash on behalf of an incoming call. Only root can have the work done.
func HashFor(ctx context.Context, b backend.Backend, password string) ([]byte, error) {
	if err := Check(ctx, b, Root); err != nil {
		return nil, err
	}
	return Hash(ctx, password)
}

// Verifier checks passwords. It remembers each user's right one, under a key
// that dies with the process, so that a job's thousand hosts cost one bcrypt.
type Verifier struct {
	key   string
	right sync.Map // from a user's name to a MAC of hash and password
}

// NewVerifier returns a verifier that remembers nothing yet.
func NewVerifier() *Verifier { return &Verifier{key: rand.Text()} }

// decoy makes a user who has no hash as slow to refuse as one who has.
func decoy() []byte { return fmt.Appendf(nil, "$2a$%02d$%s", HashCost, strings.Repeat(".", 53)) }

// Verify returns request.ErrWrongPassword unless password has that hash, which may be empty.
func (v *Verifier) Verify(ctx context.Context, from netip.AddrPort, user string, hash []byte, password string) error {
	if len(password) > MaxPasswordBytes {
		return request.ErrWrongPassword
	}
	if len(hash) == 0 {
		hash = decoy()
	}
	mac := hmac.New(sha256.New, []byte(v.key))
	mac.Write(slices.Concat(hash, []byte(password)))
	sum := mac.Sum(nil)
	// A right password queues like any other, or not being answered at once
	// would tell a guesser enough.
	return hashing.run(ctx, from, user, func() error {
		if known, ok := v.right.Load(user); ok && hmac.Equal(known.([]byte), sum) {
			return nil
		}
		if bcrypt.CompareHashAndPassword(hash, []byte(password)) != nil {
			return request.ErrWrongPassword
		}
		v.right.Store(user, sum)
		return nil
	})
}
