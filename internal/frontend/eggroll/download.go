package eggroll

import (
	"archive/zip"
	"bufio"
	"compress/flate"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/transfer"
	"github.com/muster/muster/internal/jobs/workspace"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// downloadJob builds its response in memory, so these limit its size and how many run at once.
	maxInlineBytes = 128 << 20
	inlineAtOnce   = 2
	// pieceBytes is large because the client copies its whole buffer for each piece.
	pieceBytes = 2 << 20
)

var folders = map[eggrollpb.ContentType]string{
	eggrollpb.ContentType_ALL:    "",
	eggrollpb.ContentType_MODELS: workspace.Models,
	eggrollpb.ContentType_LOGS:   workspace.Logs,
	eggrollpb.ContentType_RESULT: workspace.Result,
}

// chooseRanks validates a request, and returns the ranks that it selects, in the requested order.
func (j *jobs) chooseRanks(ctx context.Context, req *eggrollpb.DsDownloadRequest) ([]rank, error) {
	job, err := j.get(ctx, req.GetSessionId())
	if err != nil {
		return nil, err
	}
	all := ranksOf(job)
	method, level := req.GetCompressMethod(), req.GetCompressLevel()
	switch _, known := folders[req.GetContentType()]; {
	case !known:
		return nil, invalid("content_type is %d, and must be ALL, MODELS, LOGS or RESULT", req.GetContentType())
	case method != "zip" && method != "":
		return nil, invalid("compress_method is %.80q, and must be zip", method)
	case level < flate.NoCompression || level > flate.BestCompression:
		return nil, invalid("compress_level is %d, and must be from 0 to 9", level)
	case len(all) == 0:
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "job %s has no files: it is %s, and has not run",
			req.GetSessionId(), job.GetStatus().GetState().Word())
	case len(req.GetRanks()) == 0:
		return all, nil
	}
	var chosen []rank
	seen := map[int32]bool{}
	for _, number := range req.GetRanks() {
		r, err := findRank(job, all, int(number))
		if err != nil {
			return nil, err
		}
		if seen[number] { // the client would join its two zips into one
			return nil, invalid("rank %d is asked for twice", number)
		}
		chosen = append(chosen, r)
		seen[number] = true
	}
	return chosen, nil
}

// eachZip calls each for every rank of a request, with a function that writes that rank's zip.
func (j *jobs) eachZip(ctx context.Context, req *eggrollpb.DsDownloadRequest,
	each func(r rank, write func(io.Writer) error) error) error {
	ranks, err := j.chooseRanks(ctx, req)
	if err != nil {
		return err
	}
	selection := transfer.Selection{Content: folders[req.GetContentType()]}
	for _, number := range req.GetRanks() {
		selection.Ranks = append(selection.Ranks, int(number))
	}
	files, err := transfer.List(ctx, j.backend, req.GetSessionId(), selection)
	if err != nil {
		return err
	}
	byRank := map[int][]transfer.File{}
	for _, file := range files {
		inFolder := true
		if selection.Content != "" {
			file.Name, inFolder = strings.CutPrefix(file.Name, selection.Content+"/")
		}
		if inFolder && file.Info.GetProblem() == "" && filepath.IsLocal(file.Name) {
			byRank[file.Rank] = append(byRank[file.Rank], file)
		}
	}
	for _, r := range ranks {
		write := func(to io.Writer) error {
			return writeZip(ctx, to, byRank[int(r.GetRank())], int(req.GetCompressLevel()))
		}
		if err := each(r, write); err != nil {
			return fmt.Errorf("rank %d: %w", r.GetRank(), err)
		}
	}
	return nil
}

func writeZip(ctx context.Context, to io.Writer, files []transfer.File, level int) error {
	archive := zip.NewWriter(to)
	compressor, err := flate.NewWriter(nil, level)
	if err != nil {
		return err
	}
	archive.RegisterCompressor(zip.Deflate, func(to io.Writer) (io.WriteCloser, error) {
		compressor.Reset(to)
		return compressor, nil
	})
	for _, file := range files {
		header := &zip.FileHeader{
			Name: file.Name, Method: zip.Deflate, Modified: time.Unix(0, file.Info.GetModifiedUnixNs()),
		}
		mode := fs.FileMode(0o644)
		if file.Info.GetExecutable() {
			mode = 0o755
		}
		header.SetMode(mode)
		entry, err := archive.CreateHeader(header)
		if err == nil {
			err = file.Copy(ctx, entry)
		}
		if err != nil {
			return fmt.Errorf("%q: %w", file.Name, err)
		}
	}
	return archive.Close()
}

// writerFunc adapts a function that writes all of its data or fails.
type writerFunc func([]byte) error

func (w writerFunc) Write(data []byte) (int, error) {
	if err := w(data); err != nil {
		return 0, err
	}
	return len(data), nil
}

func (j *jobs) download(ctx context.Context, req *eggrollpb.DsDownloadRequest) (*eggrollpb.DownloadJobResponse, error) {
	if j.inline.Acquire(ctx, 1) != nil {
		return nil, backend.Interrupted(ctx, nil, false)
	}
	defer j.inline.Release(1)
	resp := &eggrollpb.DownloadJobResponse{SessionId: req.GetSessionId()}
	total := 0
	return resp, j.eachZip(ctx, req, func(r rank, write func(io.Writer) error) error {
		zipped := &eggrollpb.ContainerContent{ContainerId: r.id, CompressMethod: "zip"}
		resp.ContainerContent = append(resp.ContainerContent, zipped)
		return write(writerFunc(func(data []byte) error {
			if total += len(data); total > maxInlineBytes {
				return pb.Errorf(pb.Code_CODE_TOO_LARGE,
					"the zips exceed the limit of %d MiB for one response; use download_job_to", maxInlineBytes>>20)
			}
			zipped.Content = append(zipped.Content, data...)
			return nil
		}))
	})
}

// prepareDownload tells the client to download from the address that it has already dialled.
func (j *jobs) prepareDownload(ctx context.Context,
	req *eggrollpb.DsDownloadRequest) (*eggrollpb.PrepareDownloadResponse, error) {
	ranks, err := j.chooseRanks(ctx, req)
	if err != nil {
		return nil, err
	}
	address := strings.Join(metadata.ValueFromIncomingContext(ctx, ":authority"), "")
	if strings.Count(address, ":") != 1 {
		return nil, invalid(
			"Eggroll's client cannot download from %.200q: dial a host name or an IPv4 address, with a port", address)
	}
	places := make([][5]int64, len(ranks))
	for i, r := range ranks {
		places[i] = [5]int64{nodeID(r.task.GetNode()), r.id, int64(r.GetRank()), int64(r.local), int64(i)}
	}
	content, err := json.Marshal(map[string][][5]int64{address: places})
	// A job's id cannot contain a colon, so the client stops no job when it stops this session.
	return &eggrollpb.PrepareDownloadResponse{
		SessionId: "download:" + req.GetSessionId(), Content: string(content),
	}, err
}

func (j *jobs) DownloadBySplit(req *eggrollpb.DsDownloadRequest,
	stream grpc.ServerStreamingServer[eggrollpb.DsDownloadSplitResponse]) error {
	return toStatus(j.eachZip(stream.Context(), req, func(r rank, write func(io.Writer) error) error {
		pieces := bufio.NewWriterSize(writerFunc(func(data []byte) error {
			return stream.Send(&eggrollpb.DsDownloadSplitResponse{Rank: int32(r.GetRank()), Data: data})
		}), pieceBytes)
		if err := write(pieces); err != nil {
			return err
		}
		return pieces.Flush()
	}))
}
