package devcluster

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/internal/util/wholefile"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	readyPoll  = 20 * time.Millisecond
	leaderPoll = 250 * time.Millisecond
)

// AwaitReady reports whether all members were up, with a leader, before ctx ended.
func AwaitReady(ctx context.Context, store *client.Client) bool {
	absent := func(m *pb.Member) bool { return !m.GetReachable() || !m.GetStarted() }
	for {
		if status, _ := store.Status(ctx); status.GetLeaderId() != 0 && !slices.ContainsFunc(status.GetMembers(), absent) {
			return true
		}
		if !wake.After(ctx, readyPoll) {
			return false
		}
	}
}

// FollowLeader announces each leader until ctx ends. The file at path, unless that
// is empty, holds the leader's process id, and exists only while there is one.
func (c *Cluster) FollowLeader(ctx context.Context, store *client.Client, path string) {
	var announced int64
	for live := true; live; {
		name, pid := c.leader(ctx, store)
		if pid != announced {
			announced = pid
			if err := writePID(path, pid); err != nil {
				c.config.Notef("cannot keep the leader's process id in a file: %v", err)
			}
			if pid != 0 {
				c.config.Notef("%s leads, as process %d", name, pid)
			}
		}
		live = wake.After(ctx, leaderPoll)
	}
	if announced != 0 {
		_ = writePID(path, 0) // any trouble with the file has been reported
	}
}

// leader returns a pid of 0 if none of this cluster's processes is known to lead.
func (c *Cluster) leader(ctx context.Context, store *client.Client) (name string, pid int64) {
	// With every member down, a call would wait, and leave a dead process's id on file.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	status, _ := store.Status(ctx)
	for _, listed := range status.GetMembers() {
		for _, m := range c.members {
			if listed.GetId() == status.GetLeaderId() && listed.GetName() == m.name {
				return m.name, m.pid.Load()
			}
		}
	}
	return "", 0
}

// writePID replaces the file in one step. For a pid of 0 it removes it.
func writePID(path string, pid int64) error {
	switch info, err := os.Lstat(path); {
	case path == "", err != nil && pid == 0:
		return nil
	case err == nil && !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a regular file", path)
	case pid == 0:
		return os.Remove(path)
	}
	folder, err := os.OpenRoot(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer folder.Close()
	return wholefile.Write(folder, filepath.Base(path), wholefile.Attributes{}, func(to io.Writer) error {
		_, err := fmt.Fprintln(to, pid)
		return err
	})
}
