package server

import (
	"context"
	"iter"
	"time"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
)

// peerHandler is the server as other members call it.
type peerHandler struct{ *Server }

func (h peerHandler) Forward(batch []byte, refuse func(error)) {
	if o := h.epoch.Load().office; o != nil {
		o.submit(batch, refuse)
	} else {
		refuse(errNotLeader)
	}
}

func (h peerHandler) ReadIndex(ctx context.Context, from, term uint64) (uint64, error) {
	o := h.epoch.Load().office
	if o == nil || term > o.term {
		return 0, errNotLeader
	}
	return h.confirmIndex(ctx, o, from)
}

func (h peerHandler) Standing() *peerpb.PeerStatus { return h.standing() }

func (h peerHandler) ListWaits(prefix []byte, limit uint32) *pb.WaitList {
	return h.hub.Blocked(prefix, limit)
}

// poll asks peers how they stand.
func (s *Server) poll(ctx context.Context, peers []transport.Member, patience time.Duration) iter.Seq2[transport.Member, *peerpb.PeerStatus] {
	return askAll(ctx, peers, patience, func(id uint64) (*peerpb.PeerStatus, error) {
		// A call outlives our patience, so that the transport learns who is absent.
		return s.transport.Standing(s.ctx, id)
	})
}

// askAll yields the answers that come in time.
func askAll[T any](ctx context.Context, peers []transport.Member, patience time.Duration, ask func(id uint64) (T, error)) iter.Seq2[transport.Member, T] {
	type answer struct {
		from  transport.Member
		value T
		err   error
	}
	return func(yield func(transport.Member, T) bool) {
		answers := make(chan answer, len(peers))
		for _, peer := range peers {
			go func() {
				value, err := ask(peer.ID)
				answers <- answer{peer, value, err}
			}()
		}
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		for range peers {
			select {
			case a := <-answers:
				if a.err == nil && !yield(a.from, a.value) {
					return
				}
			case <-ctx.Done():
				return
			}
		}
	}
}
