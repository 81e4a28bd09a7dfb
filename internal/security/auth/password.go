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

// MaxPasswordBytes is bcrypt's limit.
const MaxPasswordBytes = 72

// HashCost is bcrypt's cost for new passwords. Only tests change it.
var HashCost = bcrypt.DefaultCost

// Hash returns the bcrypt hash that the cluster stores for a password.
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

func IsHash(text []byte) bool {
	_, err := bcrypt.Cost(text)
	return err == nil
}

// HashFor is Hash on behalf of an incoming call. Hashing is expensive, so the caller must be root.
func HashFor(ctx context.Context, b backend.Backend, password string) ([]byte, error) {
	if err := Check(ctx, b, Root); err != nil {
		return nil, err
	}
	return Hash(ctx, password)
}

// Verifier checks passwords. It caches a MAC of each user's correct password, under a key that exists only in this
// process's memory, so that a thousand hosts logging in as one user cost one bcrypt.
type Verifier struct {
	key      string
	verified sync.Map // user name to MAC of hash and password
}

func NewVerifier() *Verifier { return &Verifier{key: rand.Text()} }

// decoy is a dummy hash, so that rejecting an unknown user takes as long as rejecting a wrong password.
func decoy() []byte { return fmt.Appendf(nil, "$2a$%02d$%s", HashCost, strings.Repeat(".", 53)) }

// Verify returns request.ErrWrongPassword unless password matches hash. An empty hash matches nothing.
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
	// A cached password waits in the queue like any other. Otherwise an attacker could tell that a guess is wrong from
	// the lack of an immediate answer.
	return hashing.run(ctx, from, user, func() error {
		if known, ok := v.verified.Load(user); ok && hmac.Equal(known.([]byte), sum) {
			return nil
		}
		if bcrypt.CompareHashAndPassword(hash, []byte(password)) != nil {
			return request.ErrWrongPassword
		}
		v.verified.Store(user, sum)
		return nil
	})
}
