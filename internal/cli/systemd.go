package cli

import (
	"context"
	"errors"
	"os"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/auth"
	"github.com/muster/muster/internal/plumbing/cmdtree"
	"github.com/muster/muster/internal/plumbing/wake"
	"github.com/muster/muster/internal/server"
)

// joinPause follows a read that failed while the member was waiting to join.
const joinPause = 250 * time.Millisecond

// underSystemd reports whether this process belongs to a unit with Type=notify, which etcd's units have too.
func underSystemd() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// notifyOnceJoined tells systemd that the member is ready once it has served a linearizable read. Units that are
// ordered after it then find a cluster that serves, and a restart ends only when the member has caught up.
func notifyOnceJoined(ctx context.Context, member *server.Server, log hclog.Logger) {
	for {
		if _, err := member.Do(auth.AsMember(ctx), ops.Batch()); err == nil {
			break
		}
		if !wake.After(ctx, joinPause) {
			return
		}
	}
	if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
		log.Warn("cannot tell systemd that the member is ready", "error", err)
	}
}

// preventsRestart reports whether a member should exit with exitPermanent. Its usual statuses say when it failed,
// not why: a damaged directory and a crash both give 2. systemd can decide on a restart by nothing but the status.
func preventsRestart(cmd *cobra.Command, err error) bool {
	if cmd.CommandPath() != "muster serve" || !underSystemd() {
		return false
	}
	// A setting may be right although its file or socket cannot be opened just now.
	_, systemRefused := errors.AsType[syscall.Errno](err)
	return server.IsPermanent(err) || (cmdtree.IsUsage(err) && !systemRefused)
}
