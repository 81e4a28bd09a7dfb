package authtest

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

func staleGet(credential string) *pb.Request {
	req := ops.Batch(ops.Get([]byte("secret")))
	req.Serializable, req.Credential = true, credential
	return req
}

func TestARestartedMemberDoesNotUseItsSnapshotsStalePermissions(t *testing.T) {
	t.Parallel()
	readAll := &pb.Permission{Kind: pb.Permission_KIND_READ, Key: []byte("secret")}
	for name, c := range map[string]struct {
		// before returns the caller's credential, and after takes that caller's access away.
		before func(*secured) string
		after  func(*secured) error
	}{
		"access control is turned on": {
			func(*secured) string { return "" },
			func(s *secured) error { return s.root.EnableAuth(s.ctx) },
		},
		"a permission is revoked": {
			func(s *secured) string {
				s.addUser("ana", readAll)
				s.must(s.root.EnableAuth(s.ctx))
				return s.token("ana")
			},
			func(s *secured) error { return s.root.RevokeRole(s.ctx, "ana", "ana") },
		},
		"access control stays off": {
			func(*secured) string { return "" },
			nil,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const entriesPerSnapshot = 50
			s := &secured{t: t, ctx: membertest.Context(t)}
			s.Cluster = membertest.Start(t, 2, func(cfg *server.Config) { cfg.SnapshotCount = entriesPerSnapshot })
			s.root = s.as("root")
			s.must(s.root.AddUser(s.ctx, "root", passwordOf("root")))
			s.must(s.root.GrantRole(s.ctx, "root", "root"))
			credential := c.before(s)
			for !s.hasSnapshot(0) {
				_, err := s.root.Add(s.ctx, "secret", 1)
				s.must(err)
			}
			if c.after != nil {
				s.must(c.after(s))
			} else {
				s.addUser("bob")
			}
			s.Stop(0)
			s.Stop(1)
			s.Restart(0)
			alone := s.Server(0)
			_, err := alone.Do(auth.AsMember(s.ctx), ops.Status(&pb.GetStatus{}))
			require.NoError(t, err, "an operator can still ask what is wrong")
			if c.after == nil {
				response, err := alone.Do(s.ctx, staleGet(credential))
				require.NoError(t, err)
				assert.Contains(t, response.String(), "secret")
				return
			}

			ask := func(ctx context.Context) (read, watch error) {
				watched := make(chan error)
				go func() {
					_, err := alone.OpenWatch(ctx, &pb.WatchRequest{Key: []byte("secret"), StartRevision: 2, Credential: credential}).Recv()
					watched <- err
				}()
				_, read = alone.Do(ctx, staleGet(credential))
				return read, <-watched
			}
			brief, cancel := context.WithTimeout(s.ctx, 500*time.Millisecond)
			defer cancel()
			read, watch := ask(brief)
			assert.Error(t, read)
			assert.Error(t, watch)

			s.Restart(1)
			s.WaitHealthy()
			read, watch = ask(s.ctx)
			for _, err := range []error{read, watch} {
				assert.Contains(t, []pb.Code{pb.Code_CODE_UNAUTHENTICATED, pb.Code_CODE_PERMISSION_DENIED}, pb.AsError(err).GetCode(), err)
			}
		})
	}
}

func (s *secured) hasSnapshot(member int) bool {
	found, err := filepath.Glob(filepath.Join(s.DataDir(member), "snapshots", "*"))
	s.must(err)
	return slices.ContainsFunc(found, func(path string) bool { return !strings.HasSuffix(path, ".tmp") })
}
