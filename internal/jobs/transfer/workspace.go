package transfer

import (
	"context"

	"github.com/muster/muster/internal/api/backend"
	pb "github.com/muster/muster/proto/muster/v1"
)

// ListWorkspace returns the files at or below some paths of a job's workspace on one node, named by their paths there.
// It is for the agent that takes the job over.
func ListWorkspace(ctx context.Context, files backend.Files, job *pb.Job, node string, paths []string) ([]File, error) {
	r := remote{files: files, job: job.GetSpec().GetId(), serial: job.GetSerial(), node: node, timeout: agentTimeout}
	var found []File
	for _, path := range paths {
		listed, err := r.list(ctx, path)
		if err != nil {
			return nil, err
		}
		for _, info := range listed {
			found = append(found, File{Name: string(info.GetPath()), Info: info, remote: r})
		}
	}
	return found, nil
}
