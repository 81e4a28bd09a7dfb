package transfer

import (
	"bufio"
	"context"
	"io"
	"os"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/backend"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Submit stores the archive that pack writes, and then has submit queue a copy
// of spec that names it. The archive waits in a temporary file, not in memory.
func Submit(
	ctx context.Context, files backend.Files, spec *pb.JobSpec,
	pack func(io.Writer) error, submit func(context.Context, *pb.JobSpec) (*pb.Job, error),
) (*pb.Job, error) {
	archive, err := os.CreateTemp("", "muster-code-*")
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	// An unlinked file is deleted when the process ends, however it ends.
	if err := os.Remove(archive.Name()); err != nil {
		return nil, err
	}
	buffered := bufio.NewWriterSize(archive, backend.ChunkBytes)
	if err := pack(buffered); err != nil {
		return nil, err
	}
	if err := buffered.Flush(); err != nil {
		return nil, err
	}
	size, err := archive.Seek(0, io.SeekCurrent)
	if err != nil {
		return nil, err
	}
	// If the member that received the upload has died, the member that receives the job may not know of the upload.
	const tries = 3
	for try := 1; ; try++ {
		withCode := proto.CloneOf(spec)
		if withCode.Code, err = files.PutCode(ctx, archive, size); err != nil {
			return nil, err
		}
		if job, err := submit(ctx, withCode); pb.AsError(err).GetCode() != pb.Code_CODE_NO_CODE || try == tries {
			return job, err
		}
	}
}
