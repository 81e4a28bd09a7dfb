package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	probeName = "probe"
	// probeBytes is large enough that a nearly full disk fails the probe.
	probeBytes = 4 << 20
	probeLimit = time.Minute
	// probePeriod is how often a faulty node is probed again.
	probePeriod = 2 * time.Second
	// versionPeriod is how often an agent asks whether a cluster at version 1 has been upgraded.
	versionPeriod = 5 * time.Second
	leavingFault  = "its agent is shutting down"
	noRoomFault   = "its work directory has no room for a job's files"
)

// probe writes a file where the workspaces are, through to the disk. It returns what is wrong, if anything.
func (d *workDir) probe(ctx context.Context) (fault string) {
	// If the previous probe still hangs, wait for that one, so that probes do not pile up.
	result := d.probes.DoChan(probeName, func() (any, error) { return nil, writeProbe(d.path) })
	limit, cancel := awake.WithTimeout(context.Background(), probeLimit)
	defer cancel()
	select {
	case probed := <-result:
		err := probed.Err
		if pathError, ok := errors.AsType[*fs.PathError](err); ok {
			err = pathError.Err
		}
		if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
			return fmt.Sprint("its work directory cannot be written: ", err, d.howToFreeSpace())
		} else if err != nil {
			return fmt.Sprint("its work directory cannot be written: ", err)
		}
	case <-limit.Done():
		return fmt.Sprint("its work directory has not answered for ", probeLimit)
	case <-ctx.Done():
	}
	return ""
}

func (d *workDir) howToFreeSpace() string {
	return fmt.Sprintf("; to free space, save what you need from the folders of ended jobs in %s, and delete them",
		workspace.Folder(d.path))
}

func writeProbe(workDir string) error {
	folder := workspace.Folder(workDir)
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

// checkHealth probes the work directory, and has the node drained for as long as that fails or a job's files do not
// fit. It returns only the probe's fault, since the lack of room for one job explains no other job's failure.
func (s *session) checkHealth(ctx context.Context) (fault string) {
	fault = s.dir.probe(ctx)
	reason := fault
	if reason == "" && s.lacksRoom(ctx) {
		reason = noRoomFault + s.dir.howToFreeSpace()
	}
	if ctx.Err() == nil {
		s.setFault(ctx, reason)
	}
	if reason != "" {
		s.faulty.Raise()
	}
	return fault
}

// awaitRoom keeps the node drained until it has that many bytes free, or the attempt's job no longer needs a node.
func (s *session) awaitRoom(at *attempt, bytes int64) {
	s.faultMu.Lock()
	defer s.faultMu.Unlock()
	s.roomNeeded[at] = bytes
}

func (s *session) lacksRoom(ctx context.Context) bool {
	s.faultMu.Lock()
	defer s.faultMu.Unlock()
	maps.DeleteFunc(s.roomNeeded, func(at *attempt, bytes int64) bool {
		var disk syscall.Statfs_t
		if syscall.Statfs(s.dir.path, &disk) == nil && disk.Bavail*uint64(disk.Bsize) >= uint64(bytes) {
			return true
		}
		job := at.Assignment.GetJob()
		entry := workspace.Entry{Job: job.GetSpec().GetId(), Serial: job.GetSerial(), Dir: at.Workspace}
		now, err := s.assignmentOf(ctx, entry)
		state := now.GetJob().GetStatus().GetState()
		return err == nil && (now == nil || state.Final() || state == pb.JobState_JOB_STATE_RUNNING)
	})
	return len(s.roomNeeded) > 0
}

// watchHealth probes once at the start, since a fault may outlast an agent, and then for as long as there is a fault.
func (s *session) watchHealth(ctx context.Context) {
	for ok := true; ok; ok = s.faulty.Wait(ctx) && wake.After(ctx, probePeriod) {
		s.checkHealth(ctx)
	}
}

// awaitUpgrade registers the node again once a cluster that was at version 1 can be told all about it.
func (s *session) awaitUpgrade(ctx context.Context) {
	for done := false; !done && wake.After(ctx, versionPeriod); {
		s.faultMu.Lock()
		done = s.registered.GetRestoresFiles() || s.registerAgain(ctx, "") == nil && s.registered.GetRestoresFiles()
		s.faultMu.Unlock()
	}
}

// describe returns the node's spec. At cluster version 1 it has no newer field, since a member of the first release
// would put that in the log without knowing it.
func (a *agent) describe(ctx context.Context, fault string) (*pb.NodeSpec, error) {
	node := proto.CloneOf(a.node)
	status, err := a.Client.Status(ctx)
	if status.GetClusterVersion() >= 2 {
		node.RestoresFiles = true
		node.Fault = fault
	}
	return node, err
}

// registerAgain tells the cluster of a change to the node. The caller holds faultMu.
func (s *session) registerAgain(ctx context.Context, fault string) error {
	node, err := s.describe(ctx, fault)
	if err != nil || proto.Equal(node, s.registered) {
		return err
	}
	if _, err = agentcalls.RegisterNode(ctx, s.Client, node, s.lease); err == nil {
		s.registered = node
	}
	return err
}

func (s *session) setFault(ctx context.Context, fault string) {
	s.faultMu.Lock()
	defer s.faultMu.Unlock()
	if was := s.registered.GetFault(); was == fault || was == leavingFault {
		return
	}
	switch err := s.registerAgain(ctx, fault); {
	case err != nil:
		s.faulty.Raise()
	case s.registered.GetFault() != fault, fault == leavingFault:
	case fault == "":
		s.Logger.Info("the node's fault is gone, so it takes jobs again")
	default:
		s.Logger.Warn("the node is drained until its fault is gone", "fault", fault)
	}
}
