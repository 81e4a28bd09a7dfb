package member

import (
	"context"
	"errors"
	"os"

	"github.com/muster/muster/internal/util/origin"
)

// StartTemporary starts a cluster of one on free loopback ports, for this user alone
// where the system can tell users apart. stop ends it, and deletes its data.
func StartTemporary(ctx context.Context) (lone *Member, stop func() error, err error) {
	dir, err := os.MkdirTemp("", "muster-run-")
	if err != nil {
		return nil, nil, err
	}
	configs, err := Loopback(ctx, 1, dir)
	if err == nil {
		configs[0].Security.OwnerOnly = origin.CanCheckUsers() == nil
		lone, err = Start(ctx, configs[0])
	}
	if err != nil {
		return nil, nil, errors.Join(err, os.RemoveAll(dir))
	}
	return lone, func() error { return errors.Join(lone.Close(), os.RemoveAll(dir)) }, nil
}
