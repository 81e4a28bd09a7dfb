package transport

import (
	"context"
	"time"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

// Files makes a call about jobs' files. If the peer takes longer than patience
// the lane is dialled again; if only ctx ends, the lane's other calls go on.
func (t *Transport) Files(ctx context.Context, to uint64, call *peerpb.FilesCall, patience time.Duration) (*peerpb.FilesReply, error) {
	p, err := t.peer(to)
	if err != nil {
		return nil, err
	}
	bounded, cancel := context.WithTimeoutCause(t.ctx, patience, errSilent)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	reply, err := p.call(bounded, laneFiles, &peerpb.Message{Body: &peerpb.Message_FilesCall{FilesCall: call}})
	return reply.GetFilesReply(), err
}
