package operator

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

const (
	// joinPause is the delay between the reads that test whether the member has joined.
	joinPause = 250 * time.Millisecond
	// joinAttemptTimeout bounds one such read, after which systemd is told the cause of the wait.
	joinAttemptTimeout = 5 * time.Second
)

// underSystemd reports whether this process belongs to a unit with Type=notify, which etcd's units have too.
func underSystemd() bool { return os.Getenv("NOTIFY_SOCKET") != "" }

// notifyOnceJoined tells systemd that the member is ready once it has served a linearizable read. Units that are
// ordered after it then find a cluster that serves, and a restart ends only when the member has caught up.
// Until then its status says what it waits for.
func notifyOnceJoined(ctx context.Context, member *server.Server, log hclog.Logger) {
	status := func(text string) string { return "STATUS=" + strings.ReplaceAll(text, "\n", " ") }
	ready := daemon.SdNotifyReady
	for told := ""; ; {
		attempt, cancel := context.WithTimeout(auth.AsMember(ctx), joinAttemptTimeout)
		_, err := member.Do(attempt, ops.Batch())
		cancel()
		if backend.HasCode(err, pb.Code_CODE_CORRUPT) { // it has joined; waiting would not clear the alarm
			ready += "\n" + status(err.Error())
			break
		} else if err == nil {
			if told != "" {
				ready += "\n" + status("")
			}
			break
		}
		if cause := cmp.Or(member.Health().GetTrouble(), err.Error()); cause != told {
			told = cause
			_, _ = daemon.SdNotify(false, status("waiting to join: "+cause)) // the last call below reports a failure
		}
		if !wake.After(ctx, joinPause) {
			return
		}
	}
	if _, err := daemon.SdNotify(false, ready); err != nil {
		log.Warn("cannot tell systemd that the member is ready", "error", err)
	}
}

// PreventsRestart reports whether a member should exit with ExitPermanent. Its usual statuses say when it failed,
// not why: a damaged directory and a crash both give 2. systemd can decide on a restart by nothing but the status.
func PreventsRestart(cmd *cobra.Command, err error) bool {
	if cmd.CommandPath() != "muster serve" || !underSystemd() {
		return false
	}
	// A setting may be right although its file or socket cannot be opened just now.
	_, systemRefused := errors.AsType[syscall.Errno](err)
	return server.IsPermanent(err) || (cmdtree.IsUsage(err) && !systemRefused)
}
