package client

import (
	"context"
	"errors"
	"io"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/codepack"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

var _ backend.Files = (*Client)(nil)

// CallFiles is Do for the streams of FileService. It runs call as the view's user, and runs it again
// on another member if the connection fails.
func (c *Client) CallFiles(ctx context.Context, call func(context.Context, musterrpc.FileServiceClient) error) error {
	return c.link.Transfer(c.withIdentity(ctx), call)
}

// PutCode stores a gzipped tar on a majority of the members. A job may name the
// result for the next five minutes. Code that the cluster has is not sent again.
func (c *Client) PutCode(ctx context.Context, archive io.ReaderAt, size int64) (*pb.JobCode, error) {
	code, err := codepack.Name(io.NewSectionReader(archive, 0, size))
	if err != nil {
		return nil, err
	}
	return code, c.CallFiles(ctx, func(ctx context.Context, files musterrpc.FileServiceClient) error {
		stream, err := files.PutCode(ctx)
		if err != nil {
			return err
		}
		_ = stream.Send(&pb.PutCodeRequest{Code: code}) // Recv reports a failure
		if response, err := stream.Recv(); !response.GetSendData() {
			return err
		}
		buffer := make([]byte, min(size, backend.ChunkBytes))
		for content, sent := io.NewSectionReader(archive, 0, size), int64(0); sent < size; sent += int64(len(buffer)) {
			piece := buffer[:min(size-sent, int64(len(buffer)))]
			if _, err := io.ReadFull(content, piece); err != nil {
				return err
			}
			if stream.Send(&pb.PutCodeRequest{Data: piece}) != nil {
				break
			}
		}
		_ = stream.CloseSend() // it never fails
		_, err = stream.Recv()
		return err
	})
}

// GetCode writes the archive of a job that has not ended.
func (c *Client) GetCode(ctx context.Context, job string, to io.Writer) error {
	var offset int64
	return c.CallFiles(ctx, func(ctx context.Context, files musterrpc.FileServiceClient) error {
		stream, err := files.GetCode(ctx, &pb.GetCodeRequest{Job: job, Offset: offset})
		for err == nil {
			var piece *pb.GetCodeResponse
			if piece, err = stream.Recv(); errors.Is(err, io.EOF) {
				return nil
			} else if err == nil {
				offset += int64(len(piece.GetData()))
				_, err = to.Write(piece.GetData())
			}
		}
		return err
	})
}
