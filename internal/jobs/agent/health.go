package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/launch/awake"
	"github.com/muster/muster/internal/util/wake"
)

const (
	probeName = "probe"
	// probeBytes is enough that the last crumbs of a full disk do not pass.
	probeBytes = 4 << 20
	probeLimit = time.Minute
	// probePeriod is how often a faulty node is probed again.
	probePeriod  = 2 * time.Second
	leavingFault = "its agent is shutting down"
)

// probe writes a file where the workspaces are, through to the disk. It returns what is wrong, if anything.
func (d *workDir) probe(ctx context.Context) (fault string) {
	// One that hangs is waited for again, so that they do not pile up.
	result := d.probes.DoChan(probeName, func() (any, error) { return nil, writeProbe(d.path) })
	limit, cancel := awake.WithTimeout(context.Background(), probeLimit)
	defer cancel()
	select {
	case probed := <-result:
		err := probed.Err
		if pathError, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathError.Err
		}
		if err != nil {
			return fmt.Sprint("its work directory cannot be written: ", err)
		}
	case <-limit.Done():
		return fmt.Sprint("its work directory has not answered for ", probeLimit)
	case <-ctx.Done():
	}
	return ""
}

func writeProbe(workDir string) error {
	folder := filepath.Dir(string(workspace.Of(workDir, probeName, 0)))
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return err
	}
	file, err := os.Create(filepath.Join(folder, probeName))
	if err != nil {
		return err
	}
	data := make([]byte, probeBytes)
	_, _ = rand.Read(data) // zeros would take no room on a disk that compresses
	_, err = file.Write(data)
	return cmp.Or(err, file.Sync(), file.Close(), os.Remove(file.Name()))
}

// checkHealth probes the work directory, and has the node drained for as long as that fails.
func (s *session) checkHealth(ctx context.Context) (fault string) {
	if fault = s.dir.probe(ctx); ctx.Err() == nil {
		s.setFault(ctx, fault)
	}
	if fault != "" {
		s.faulty.Raise()
	}
	return fault
}

// watchHealth probes at the start, since a fault may outlast an agent, and then for as long as there is one.
func (s *session) watchHealth(ctx context.Context) {
	for ok := true; ok; ok = s.faulty.Wait(ctx) && wake.After(ctx, probePeriod) {
		s.checkHealth(ctx)
	}
}

func (s *session) setFault(ctx context.Context, fault string) {
	s.faultMu.Lock()
	defer s.faultMu.Unlock()
	if fault == s.fault || s.fault == leavingFault {
		return
	}
	// A member of the first release would put the field in the log without knowing it.
	status, err := s.Client.Status(ctx)
	if err == nil && status.GetClusterVersion() < 2 {
		return
	}
	node := proto.CloneOf(s.node)
	node.Fault = fault
	if err == nil {
		_, err = s.Client.RegisterNode(ctx, node, s.lease)
	}
	switch {
	case err != nil:
		s.faulty.Raise()
		return
	case fault == "":
		s.Logger.Info("the work directory can be written again, so the node takes jobs")
	case fault != leavingFault:
		s.Logger.Warn("the node is drained until its fault is gone", "fault", fault)
	}
	s.fault = fault
}
