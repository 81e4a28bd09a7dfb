package eggrollclient

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"google.golang.org/grpc"

	eggrollpb "github.com/muster/muster/proto/eggroll"
)

// Job is the job that ID names on the server at the far end of Conn.
type Job struct {
	Conn *grpc.ClientConn
	ID   string
}

// Submit gives req the job's id, and returns the ranks once they have started.
func (j Job) Submit(ctx context.Context, req *eggrollpb.SubmitJobRequest) ([]*eggrollpb.Processor, error) {
	req.SessionId = j.ID
	resp := &eggrollpb.SubmitJobResponse{}
	err := Call(ctx, j.Conn, "job/submitJob", req, resp)
	return resp.GetProcessors(), err
}

// Status is empty if there is no such job.
func (j Job) Status(ctx context.Context) (string, error) {
	resp := &eggrollpb.QueryJobStatusResponse{}
	err := Call(ctx, j.Conn, "job/queryJobStatus", &eggrollpb.JobId{SessionId: j.ID}, resp)
	return resp.GetStatus(), err
}

// Query returns the status and the ranks.
func (j Job) Query(ctx context.Context) (*eggrollpb.QueryJobResponse, error) {
	resp := &eggrollpb.QueryJobResponse{}
	return resp, Call(ctx, j.Conn, "job/queryJob", &eggrollpb.JobId{SessionId: j.ID}, resp)
}

// Stop sends stopJob.
func (j Job) Stop(ctx context.Context) error {
	return Call(ctx, j.Conn, "job/stopJob", &eggrollpb.JobId{SessionId: j.ID}, &eggrollpb.JobId{})
}

// Kill sends killJob.
func (j Job) Kill(ctx context.Context) error {
	return Call(ctx, j.Conn, "job/killJob", &eggrollpb.JobId{SessionId: j.ID}, &eggrollpb.JobId{})
}

func (j Job) downloadRequest(content eggrollpb.ContentType, ranks []int32) *eggrollpb.DsDownloadRequest {
	return &eggrollpb.DsDownloadRequest{
		SessionId: j.ID, Ranks: ranks, CompressMethod: "zip", CompressLevel: 1, ContentType: content,
	}
}

// Download returns the ranks' zips from one answer, in the order asked for.
func (j Job) Download(ctx context.Context, content eggrollpb.ContentType, ranks ...int32) (zips [][]byte, _ error) {
	resp := &eggrollpb.DownloadJobResponse{}
	err := Call(ctx, j.Conn, "job/downloadJob", j.downloadRequest(content, ranks), resp)
	for _, container := range resp.GetContainerContent() {
		zips = append(zips, container.GetContent())
	}
	return zips, err
}

// DownloadBySplit takes the three steps of download_job_to, and returns the zips
// by rank. It follows no address but the one that Conn has.
func (j Job) DownloadBySplit(
	ctx context.Context, content eggrollpb.ContentType, ranks ...int32,
) (map[int32][]byte, error) {
	prepared := &eggrollpb.PrepareDownloadResponse{}
	if err := Call(ctx, j.Conn, "job/prepareJobDownload", j.downloadRequest(content, ranks), prepared); err != nil {
		return nil, err
	}
	var places map[string][][5]int64
	if err := json.Unmarshal([]byte(prepared.GetContent()), &places); err != nil {
		return nil, err
	}
	if len(places) != 1 || places[j.Conn.Target()] == nil {
		return nil, fmt.Errorf("%s sends the client elsewhere: %s", j.Conn.Target(), prepared.GetContent())
	}
	ranks = nil
	for _, place := range places[j.Conn.Target()] {
		ranks = append(ranks, int32(place[2]))
	}
	zips := map[int32][]byte{}
	stream, err := eggrollpb.NewDsDownloadServiceClient(j.Conn).DownloadBySplit(ctx, j.downloadRequest(content, ranks))
	for err == nil {
		var piece *eggrollpb.DsDownloadSplitResponse
		if piece, err = stream.Recv(); err == nil {
			zips[piece.GetRank()] = append(zips[piece.GetRank()], piece.GetData()...)
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return zips, Call(ctx, j.Conn, "session/stopSession", &eggrollpb.SessionMeta{Id: prepared.GetSessionId()},
		&eggrollpb.SessionMeta{})
}

// Log follows a log until the job has ended. A refusal is an error that begins with its code.
func (j Job) Log(ctx context.Context, req *eggrollpb.GetLogRequest, each func(line string)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	req.SessionId = j.ID
	stream, err := eggrollpb.NewExtendTransferServerClient(j.Conn).GetLog(ctx)
	if err != nil {
		return err
	}
	_, _, _ = stream.Send(req), stream.Send(req), stream.CloseSend() // Recv reports a failure
	for {
		resp, err := stream.Recv()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case resp.GetCode() != "0":
			return fmt.Errorf("%s: %s", resp.GetCode(), resp.GetMsg())
		}
		for _, line := range resp.GetDatas() {
			each(line)
		}
	}
}
