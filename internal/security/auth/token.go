package auth

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"strconv"
	"strings"
	"time"

	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// A token is 130 random bits, a dot, and the Unix time at which it expires. The cluster stores only its digest, so
// tokens cannot be recovered from a log or a backup.

func NewToken(expires time.Time) (token string, digest []byte) {
	token = rand.Text() + "." + strconv.FormatInt(expires.Unix(), 10)
	sum := sha256.Sum256([]byte(token))
	return token, sum[:]
}

// Principal describes a credential for the state machine, which resolves it to a user. It returns nil for an empty
// credential, unless the caller is the member itself.
func Principal(ctx context.Context, credential string) *logpb.Principal {
	switch {
	case credential == Nobody:
		return &logpb.Principal{}
	case credential != "":
		var digest [sha256.Size]byte // an expired token keeps the zero digest, which matches no token
		_, expiry, _ := strings.Cut(credential, ".")
		if expires, err := strconv.ParseInt(expiry, 10, 64); err == nil && time.Now().Unix() < expires {
			digest = sha256.Sum256([]byte(credential))
		}
		return &logpb.Principal{TokenDigest: digest[:]}
	case ctx.Value(memberKey{}) != nil:
		return &logpb.Principal{Member: true}
	}
	return nil
}
