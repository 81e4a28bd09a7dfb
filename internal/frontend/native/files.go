package native

import (
	"context"
	"errors"
	"io"
	"time"

	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/grpcerr"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// stallTimeout is how long an upload may hold its place without sending anything.
const stallTimeout = 30 * time.Second

// FileMember is what FileService needs. It takes the caller's credential from the context.
type FileMember interface {
	StoreCode(ctx context.Context, code *pb.JobCode, fill func(io.Writer) error) error
	OpenCode(ctx context.Context, job string) (io.ReadSeekCloser, error)
	QueryFiles(ctx context.Context, query *pb.FileQuery) (*pb.FileAnswer, error)
	AttachAgent(ctx context.Context, node string, stream backend.AgentStream) error
}

// RegisterFiles serves FileService.
func RegisterFiles(registrar grpc.ServiceRegistrar, member FileMember) {
	musterrpc.RegisterFileServiceServer(registrar, &fileService{member: member})
}

type fileService struct {
	musterrpc.UnimplementedFileServiceServer
	member FileMember
}

// promptly is recv with a time limit. gRPC ends a recv that outlasts its handler.
func promptly[T any](recv func() (*T, error)) (*T, error) {
	var message *T
	done := make(chan error, 1)
	go func() {
		var err error
		message, err = recv()
		done <- err
	}()
	select {
	case err := <-done:
		return message, err
	case <-time.After(stallTimeout):
		return nil, pb.Errorf(pb.Code_CODE_TIMEOUT, "the caller has sent nothing for %v", stallTimeout)
	}
}

func (s *fileService) PutCode(stream musterrpc.FileService_PutCodeServer) error {
	first, err := promptly(stream.Recv)
	if err != nil {
		return grpcerr.ToStatus(err)
	}
	err = s.member.StoreCode(stream.Context(), first.GetCode(), func(to io.Writer) error {
		if err := stream.Send(&pb.PutCodeResponse{SendData: true}); err != nil {
			return err
		}
		for piece := first; ; {
			if _, err := to.Write(piece.GetData()); err != nil {
				return err
			}
			if piece, err = promptly(stream.Recv); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
		}
	})
	if err != nil {
		return grpcerr.ToStatus(err)
	}
	return stream.Send(&pb.PutCodeResponse{})
}

func (s *fileService) GetCode(req *pb.GetCodeRequest, stream musterrpc.FileService_GetCodeServer) error {
	archive, err := s.member.OpenCode(stream.Context(), req.GetJob())
	if err != nil {
		return grpcerr.ToStatus(err)
	}
	defer archive.Close()
	if _, err := archive.Seek(req.GetOffset(), io.SeekStart); err != nil {
		return invalidStatus("the offset is out of range")
	}
	for buffer := make([]byte, backend.ChunkBytes); ; {
		n, err := archive.Read(buffer)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = stream.Send(&pb.GetCodeResponse{Data: buffer[:n]})
		}
		if err != nil {
			return err
		}
	}
}

func (s *fileService) QueryFiles(ctx context.Context, query *pb.FileQuery) (*pb.FileAnswer, error) {
	answer, err := s.member.QueryFiles(ctx, query)
	return answer, grpcerr.ToStatus(err)
}

func (s *fileService) ServeFiles(stream musterrpc.FileService_ServeFilesServer) error {
	first, err := promptly(stream.Recv)
	if err == nil {
		err = s.member.AttachAgent(stream.Context(), first.GetNode(), stream)
	}
	return grpcerr.ToStatus(err)
}
