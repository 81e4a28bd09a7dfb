package eggroll

import (
	"cmp"
	"context"
	"path"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"

	"github.com/muster/muster/internal/jobs/transfer"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/wake"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	codeLines  = "0"
	codeNoFile = "110"
	codeNoRank = "111"
)

const (
	defaultTail = 200
	// linger is how long a stream stays open after its job ends. EggrollClient.get_log hangs unless it cancels the
	// stream itself, which it does after about 5 s.
	linger = time.Minute
)

// GetLog follows one of a rank's logs until the job has ended.
func (j *jobs) GetLog(stream grpc.BidiStreamingServer[eggrollpb.GetLogRequest, eggrollpb.GetLogResponse]) error {
	req, err := stream.Recv()
	if err != nil {
		return err
	}
	ctx := stream.Context()
	asking, stopAsking := context.WithCancel(ctx)
	go func() {
		defer stopAsking()
		for err := error(nil); err == nil; {
			_, err = stream.Recv()
		}
	}()
	refuse := func(code string, err error) error {
		return stream.Send(&eggrollpb.GetLogResponse{Code: code, Msg: strings.ToValidUTF8(err.Error(), "?")})
	}

	job, err := j.get(ctx, req.GetSessionId())
	if notFound(err) {
		return refuse(codeNoRank, err)
	} else if err != nil {
		return toStatus(err)
	}
	number, err := parseRank(job, cmp.Or(req.GetRank(), "0"))
	if err != nil {
		return refuse(codeNoRank, err)
	}
	name := cmp.Or(req.GetLogType(), "INFO") + ".log"
	if path.Base(name) != name {
		return refuse(codeNoFile,
			invalid("logType is %.80q, and must be the name of a file in logs/, less .log", req.GetLogType()))
	}
	err = transfer.Logs(ctx, j.backend, req.GetSessionId(), transfer.LogOptions{
		Ranks: []int{number}, Path: path.Join(workspace.Dir("").Folder(number, workspace.Logs), name),
		Tail: new(cmp.Or(max(int(req.GetStartLine()), 0), defaultTail)), Follow: true,
	}, func(piece transfer.LogPiece) error {
		resp := &eggrollpb.GetLogResponse{Code: codeLines}
		for line := range strings.Lines(strings.ToValidUTF8(string(piece.Data), "\uFFFD")) {
			resp.Datas = append(resp.Datas, strings.TrimRight(line, "\r\n"))
		}
		return stream.Send(resp)
	})
	if notFound(err) {
		return refuse(codeNoFile, err)
	} else if err == nil {
		wake.After(asking, linger)
	}
	return toStatus(err)
}

// parseRank accepts a rank that has not started yet.
func parseRank(job *pb.Job, text string) (int, error) {
	number, err := strconv.Atoi(text)
	if err != nil {
		return 0, invalid("the rank %.80q is not a number", text)
	}
	if number < 0 || number >= int(job.GetSpec().GetResources().GetTotalGpus()) {
		_, err = findRank(job, ranksOf(job), number)
	}
	return number, err
}
