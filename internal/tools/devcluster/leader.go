package devcluster

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/internal/util/wholefile"
)

const leaderPoll = 250 * time.Millisecond

// FollowLeader announces each leader until ctx ends. The file at path, unless that
// is empty, holds the leader's process id, and exists only while there is one.
func (c *Cluster) FollowLeader(ctx context.Context, store *client.Client, path string) {
	var announced int
	for live := true; live; {
		name, pid := c.leader(ctx, store)
		if pid != announced {
			announced = pid
			if err := writePID(path, pid); err != nil {
				c.notef("cannot keep the leader's process id in a file: %v", err)
			}
			if pid != 0 {
				c.notef("%s leads, as process %d", name, pid)
			}
		}
		live = wake.After(ctx, leaderPoll)
	}
	if announced != 0 {
		_ = writePID(path, 0) // any trouble with the file has been reported
	}
}

// leader returns a pid of 0 if none of this cluster's processes is known to lead.
func (c *Cluster) leader(ctx context.Context, store *client.Client) (name string, pid int) {
	// With every member down, a call would wait, and leave a dead process's id on file.
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	status, _ := store.Status(ctx)
	for _, listed := range status.GetMembers() {
		for _, m := range c.Members {
			if listed.GetId() == status.GetLeaderId() && listed.GetName() == m.Name && m.Running() {
				return m.Name, m.Process().PID()
			}
		}
	}
	return "", 0
}

// writePID replaces the file in one step. For a pid of 0 it removes it.
func writePID(path string, pid int) error {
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
